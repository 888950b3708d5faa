"""How a job and its secrets get from the launcher to the driver."""

import base64
import json
from dataclasses import asdict

from lance_late_fetch.spec.job import Credentials

#: The pickled job, inside the archive of the engine that reads it.
JOB_FILE = "job.pickle"
#: In client mode the secrets go by the environment, which leaves no file behind after a kill.
SECRETS_VARIABLE = "AIRFLOW_LANCE_SECRET"
#: In cluster mode they go by a Spark property. Spark masks the value of a key that says "secret".
SECRETS_PROPERTY = "spark.airflowLance.secret"


def seal(credentials: Credentials) -> str:
    """Encoded, not encrypted: a properties file would eat backslashes."""
    return base64.urlsafe_b64encode(json.dumps(asdict(credentials)).encode()).decode()


def unseal(text: str) -> Credentials:
    return Credentials(**json.loads(base64.urlsafe_b64decode(text)))


def failure_path(run_key: str) -> str:
    """Where in the target's folder a driver that has no stdout to its launcher leaves its error."""
    return f"_airflow_lance/failures/{run_key}.json"


def measurements_path(attempt_id: str) -> str:
    """Where in the target's folder the driver leaves the report's figures, for this try or a later one."""
    return f"_airflow_lance/measurements/{attempt_id}.json"
