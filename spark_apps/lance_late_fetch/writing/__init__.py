"""Staging rows for a target: matching its columns, running the transform, and writing fragments."""
