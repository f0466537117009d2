"""Stages that look at whole episodes: derived fields, filters and splits."""
