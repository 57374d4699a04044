"""Recognise, read, write and download weight files."""
