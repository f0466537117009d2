"""UMI's samples."""
