"""Apache Airflow provider for Spark jobs over Lance tables."""
