"""The engine: runs a query on light columns and row addresses, and fetches heavy columns last.

Airflow imports the plain values in this package while it parses DAGs, so the verbs, which load Lance,
Arrow and Spark, are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lance_late_fetch.api import fetch, publish, read
    from lance_late_fetch.spec.checks import Checks

__all__ = ["Checks", "fetch", "publish", "read"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'spec.checks' if name == 'Checks' else 'api'}"), name)
