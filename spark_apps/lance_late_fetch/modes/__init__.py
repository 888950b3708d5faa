"""The ways in which a run can write. Each module stages one kind of change."""
