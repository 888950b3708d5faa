"""Airflow's simple auth manager knows no rights on single DAGs."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OwnDagOnly(SimpleAuthManager):
    """A viewer may read only the DAG that has their name."""

    def is_authorized_dag(self, *, user, details=None, **request):
        if user.role.lower() == "viewer" and details and details.id not in (None, user.username):
            return False
        return super().is_authorized_dag(user=user, details=details, **request)
