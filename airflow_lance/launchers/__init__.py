"""The ways to start the Spark app for a job."""
