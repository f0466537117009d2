"""The engine. Each operator of a chain is one node, which turns an array of indices into a batch."""
