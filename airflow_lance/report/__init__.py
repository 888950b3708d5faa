"""The run report: what it holds, its page, and how Airflow's UI reaches it."""

URL_PREFIX = "/lance"
