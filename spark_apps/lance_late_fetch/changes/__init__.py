"""Which rows were added or changed between two versions of a table."""
