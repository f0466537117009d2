"""What is learnt about a dataset and joined to it later: the outputs of a model, and the quality of episodes."""
