"""How the driver talks to whoever launched it: marked lines of JSON among Spark's own output."""

import json
import sys
from typing import Any, Literal

Kind = Literal["log", "explanation", "receipt", "failure"]

_MARK = "@airflow-lance "


def emit(kind: Kind, data: dict[str, Any]) -> None:
    sys.stdout.write(f"\n{_MARK}{json.dumps([kind, data])}\n")
    sys.stdout.flush()


def parse(line: str) -> tuple[Kind, dict[str, Any]] | None:
    _, mark, text = line.partition(_MARK)
    try:
        return json.JSONDecoder().raw_decode(text)[0] if mark else None
    except json.JSONDecodeError:  # the JVM's own output cut into the line
        return None
