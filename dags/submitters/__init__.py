"""Example DAGs that stage a job for a managed Spark. They are built in CI, but never run against the services."""
