"""Octo's samples of the Open X-Embodiment datasets."""
