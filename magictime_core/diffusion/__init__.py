"""Diffusion as functions on tensors, for any model. Latents are [channels, frames, height, width]."""
