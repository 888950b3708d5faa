"""Committing a change exactly once. docs/guarantees.md explains the protocol."""
