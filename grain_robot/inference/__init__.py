"""A config's transforms on the robot: forwards for an observation, and backwards for a prediction."""
