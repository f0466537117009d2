"""Diffusion Policy's samples."""
