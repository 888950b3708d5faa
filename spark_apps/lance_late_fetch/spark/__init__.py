"""The driver: plans a job, runs it on Spark and publishes it."""
