"""Several datasets of one robot, opened as one."""
