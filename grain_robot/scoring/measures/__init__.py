"""What `gr.quality` and `grain-robot validate` measure of each episode, in one pass."""
