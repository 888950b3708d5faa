"""The `airflow-lance` command."""

from airflow_lance.cli.commands import main

__all__ = ["main"]
