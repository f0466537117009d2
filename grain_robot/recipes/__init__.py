"""How samples are cut from a source."""
