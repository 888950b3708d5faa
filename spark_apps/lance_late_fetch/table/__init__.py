"""Access to a Lance table: its store, its pins and holds, and its history."""
