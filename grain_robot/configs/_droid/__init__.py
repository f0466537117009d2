"""openpi's DROID samples."""
