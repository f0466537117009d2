"""`gr.convert`: a source or a config, written as our store or as a LeRobot dataset."""
