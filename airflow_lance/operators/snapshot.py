"""Pins a version of a table."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.base import LanceOperator
from lance_late_fetch.errors import JobError
from lance_late_fetch.snapshot import parse_version


class LanceSnapshotOperator(LanceOperator):
    """Pins one version of a Lance table, and pushes the pin to XCom.

    The latest version is pinned, unless one of `version`, `tag` and `asof` chooses another. A template
    that renders as nothing or as "None" counts as not given.

    :param uri: The table. (templated)
    :param lance_conn_id: Its connection. Local paths need none. (templated)
    :param version: A version number. (templated)
    :param tag: A tag's name. (templated)
    :param asof: The version that was the latest at this time, which is UTC if it has no zone. (templated)
    :param hold: Protects the version from cleanup for this long. Only this needs write access.
    """

    template_fields: Sequence[str] = ("uri", "lance_conn_id", "version", "tag", "asof")

    def __init__(
        self,
        *,
        uri: str,
        lance_conn_id: str | None = None,
        version: int | str | None = None,
        tag: str | None = None,
        asof: datetime | str | None = None,
        hold: timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if hold is not None and not (isinstance(hold, timedelta) and hold > timedelta(0)):
            raise ValueError(f"hold is {hold!r}. Give a positive timedelta.")
        self.uri = uri
        self.lance_conn_id = lance_conn_id
        self.version = version
        self.tag = tag
        self.asof = asof
        self.hold = hold

    def execute(self, context: Context) -> dict[str, Any]:
        from lance_late_fetch.storage import tables

        with templated.failing_at_once():
            chosen = [
                name for name in ("version", "tag", "asof") if not templated.is_unset(getattr(self, name))
            ]
            if len(chosen) > 1:
                raise JobError(f"Give at most one of version, tag and asof, not {' and '.join(chosen)}.")
            location = LanceHook(self.lance_conn_id).location(self.uri)
            pin = tables.pin_version(
                location,
                conn_id=self.lance_conn_id or None,
                version=parse_version(self.version) if "version" in chosen else None,
                tag=str(self.tag).strip() if "tag" in chosen else None,
                asof=templated.moment(self.asof, "asof") if "asof" in chosen else None,
            )
            self.log.info("Pinned version %s of %s", pin.version, pin.uri)
            if self.hold:
                self.log.info("Held until %s", tables.hold_version(pin, location, self.hold).isoformat())
        return pin.to_json()
