"""How a launcher and the driver talk: the request and its secrets go in, and marked lines of JSON come out."""

import base64
import json
import secrets
import sys
from dataclasses import asdict
from typing import Any, Literal

from lance_late_fetch.errors import JobError, LateFetchError, TransientError
from lance_late_fetch.spec.secrets import Credentials, redact

#: What to do, in the engine's archive: `{"jobs": [job, …]}`, or `{"query": …, "target": …}` to explain it, or the
#: same with a `limit` to preview it. A bundle's also has `staged`: its Spark settings, and its options without keys.
REQUEST_FILE = "request.json"
#: The credentials are split into two parts, each of which is random noise without the other. One is this file
#: in the archive, and the other travels with the driver's settings. Kubernetes shows those in a ConfigMap.
SECRETS_FILE = "secrets.bin"
#: In client mode the second part goes by the environment, which leaves no file behind after a kill.
SECRETS_VARIABLE = "AIRFLOW_LANCE_SECRET"
#: In cluster mode it goes by a Spark property. Spark masks the value of a key that says "secret".
SECRETS_PROPERTY = "spark.airflowLance.secret"

EventKind = Literal["log", "explanation", "preview", "failure", "jvm"]

_MARK = "@airflow-lance "


def split_secrets(credentials: Credentials) -> tuple[bytes, str]:
    """Encrypts with a one-time pad. Returns the content of SECRETS_FILE, and the pad as text."""
    data = json.dumps(asdict(credentials)).encode()
    pad = secrets.token_bytes(len(data))
    return _xor(data, pad), base64.urlsafe_b64encode(pad).decode()


def join_secrets(content: bytes, pad: str) -> Credentials:
    return Credentials(**json.loads(_xor(content, base64.urlsafe_b64decode(pad))))


def error_to_json(error: LateFetchError, credentials: Credentials) -> dict[str, Any]:
    return {"message": redact(str(error), credentials.secrets), "retryable": error.retryable}


def error_from_json(data: dict[str, Any]) -> LateFetchError:
    return (TransientError if data["retryable"] else JobError)(data["message"])


def emit(kind: EventKind, data: dict[str, Any]) -> None:
    """Prints an event among Spark's own output."""
    sys.stdout.write(f"\n{_MARK}{json.dumps([kind, data])}\n")
    sys.stdout.flush()


def parse_event(line: str) -> tuple[EventKind, dict[str, Any]] | None:
    _, mark, text = line.partition(_MARK)
    try:
        return json.JSONDecoder().raw_decode(text)[0] if mark else None
    except json.JSONDecodeError:  # the JVM's own output cut into the line
        return None


def _xor(one: bytes, other: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(one, other, strict=True))
