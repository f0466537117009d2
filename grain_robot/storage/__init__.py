"""Bytes in folders and buckets. Knows no dataset format."""
