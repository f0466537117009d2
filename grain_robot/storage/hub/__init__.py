"""Datasets on the Hugging Face Hub, and the copies of them that are already on this machine."""
