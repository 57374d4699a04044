"""Inputs and outputs of the official code on synthetic full-size weights."""
