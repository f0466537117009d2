"""Stages that change a batch after it is read."""
