"""The folders that `gr.annotate` writes: their stored form, and their columns as fields of a source."""
