"""The operators. Importing them loads neither Lance, Arrow nor Spark."""

from airflow_lance.operators.jobs import (
    LanceAddColumnsOperator,
    LanceBackfillOperator,
    LanceDeleteOperator,
    LanceLateFetchSparkOperator,
    LanceRevertOperator,
    LanceTakedownOperator,
    LanceUpsertOperator,
)
from airflow_lance.operators.maintenance import LanceMaintenanceOperator
from airflow_lance.operators.partitions import from_events
from airflow_lance.operators.receipt import LanceReceiptOperator
from airflow_lance.operators.snapshot import LanceSnapshotOperator
from airflow_lance.operators.status import LanceStatusOperator
from lance_late_fetch.spec.calls import Calls
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.files import Files
from lance_late_fetch.spec.maintenance import Index
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.partition_lists import days
from lance_late_fetch.spec.values import Exactly

__all__ = [
    "Calls",
    "Checks",
    "Exactly",
    "Files",
    "Index",
    "LanceAddColumnsOperator",
    "LanceBackfillOperator",
    "LanceDeleteOperator",
    "LanceLateFetchSparkOperator",
    "LanceMaintenanceOperator",
    "LanceReceiptOperator",
    "LanceRevertOperator",
    "LanceSnapshotOperator",
    "LanceStatusOperator",
    "LanceTakedownOperator",
    "LanceUpsertOperator",
    "NewTable",
    "days",
    "from_events",
]
