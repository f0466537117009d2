"""Ways to look at a dataset and its batches before training on them."""
