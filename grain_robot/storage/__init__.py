"""Reads and writes bytes in folders, in buckets and on the Hub. Nothing here knows a dataset format."""
