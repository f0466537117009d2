"""What may still change between releases."""

from grain_robot.configs._combine import contiguous

__all__ = ["contiguous"]
