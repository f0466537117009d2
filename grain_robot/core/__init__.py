"""What every stage shares: randomness, the form of a batch, and its spec."""
