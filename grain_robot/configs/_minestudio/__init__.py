"""MineStudio's samples."""
