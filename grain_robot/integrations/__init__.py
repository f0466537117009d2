"""Adapters to training frameworks. Each imports its framework only when it is called."""

from grain_robot.integrations import openpi, torch

__all__ = ["openpi", "torch"]
