"""The engine: runs a query on light columns and row addresses, and fetches heavy columns last.

Airflow imports the plain values in this package while it parses DAGs, so nothing here may load
Lance, Arrow or Spark on import.
"""

__version__ = "0.1.0"
