"""Stages that turn anchors into the keys of a batch."""
