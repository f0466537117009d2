"""`convert`."""

from grain_robot.conversion.convert import convert

__all__ = ["convert"]
