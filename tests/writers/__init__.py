"""Small datasets of each format, written with that format's own libraries."""
