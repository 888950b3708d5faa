"""The operators. Importing them loads neither Lance, Arrow nor Spark."""

from airflow_lance.operators.late_fetch import LanceLateFetchSparkOperator
from airflow_lance.operators.snapshot import LanceSnapshotOperator

__all__ = ["LanceLateFetchSparkOperator", "LanceSnapshotOperator"]
