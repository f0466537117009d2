"""What may still change between releases."""

from grain_robot.configs._combine import contiguous, pooled

__all__ = ["contiguous", "pooled"]
