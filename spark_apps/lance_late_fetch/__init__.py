"""The engine: runs a query on light columns and row addresses, and fetches heavy columns last.

Airflow imports the plain values in this package while it parses DAGs, so the verbs, which load Lance,
Arrow and Spark, are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.values import Exactly

if TYPE_CHECKING:
    from lance_late_fetch.api import explain, fetch, publish, read

__all__ = ["Checks", "Exactly", "NewTable", "explain", "fetch", "publish", "read"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api"), name)
