"""Writes any source as a LeRobot v3 dataset."""
