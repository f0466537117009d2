"""Labels from a table beside the data, as fields of a source."""
