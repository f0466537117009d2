"""Statistics of what the model sees."""
