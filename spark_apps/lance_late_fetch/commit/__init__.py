"""Committing a change exactly once. docs/commit-protocol.md explains the protocol."""
