"""Which anchor of which dataset stands at each position. Integers only."""
