"""The run report and the table's page: what they hold, and how Airflow's UI reaches them."""

URL_PREFIX = "/lance"
