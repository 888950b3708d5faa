"""Pins a version of a table."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, XComArg

from airflow_lance import assets, pinning, templated
from airflow_lance.hooks import LanceHook
from airflow_lance.lineage import Lineage, described
from airflow_lance.operators.recording import LanceRecordingOperator
from airflow_lance.report import kept
from airflow_lance.report.summary import Look
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.pin import Pin, parse_version

if TYPE_CHECKING:
    from lance_late_fetch.table.store import Store

_LONGEST_HOLD = timedelta(days=1000 * 366)


class LanceSnapshotOperator(LanceRecordingOperator):
    """Pins one version of a Lance table, and pushes the pin to XCom.

    The latest version is pinned, unless one of `version`, `tag` and `asof` chooses another. A template
    that renders as nothing or as "None" counts as not given.

    :param uri: The table, or its name such as `catalog://web.pages`. (templated)
    :param lance_conn_id: Its connection. Local paths need none. (templated)
    :param version: A version number. (templated)
    :param tag: A tag's name. (templated)
    :param asof: The version that was the latest at this time, which is UTC if it has no zone. (templated)
    :param branch: A branch, in place of the main line. `version` and `asof` then count on it. (templated)
    :param from_event: Pins the version that the run's asset events announced, if there are any, and no other
        is chosen.
    :param since: Exposes only the rows added after a version, an earlier pin, or for "target" after the last
        increment in the job's target. (templated)
    :param hold: Protects the version from cleanup for this long. Only this needs write access.
    """

    template_fields: Sequence[str] = ("uri", "lance_conn_id", "version", "tag", "asof", "branch", "since")

    def __init__(
        self,
        *,
        uri: str,
        lance_conn_id: str | None = None,
        version: int | str | None = None,
        tag: str | None = None,
        asof: datetime | str | None = None,
        branch: str | None = None,
        from_event: bool = False,
        since: Any = None,
        hold: timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if hold is not None and not (isinstance(hold, timedelta) and timedelta(0) < hold <= _LONGEST_HOLD):
            raise ValueError(f"hold is {hold!r}. Give a positive timedelta of up to 1,000 years.")
        self.uri = uri
        self.lance_conn_id = lance_conn_id
        self.version = version
        self.tag = tag
        self.asof = asof
        self.branch = branch
        self.from_event = from_event
        self.since = since
        self.hold = hold
        # A task that was skipped gives None, which must not come to mean every row.
        self._since_is_a_task = isinstance(since, XComArg)
        self.declare_tables(kwargs, reads=[uri])

    def execute(self, context: Context) -> dict[str, Any]:
        from lance_late_fetch.table.holds import hold_version
        from lance_late_fetch.table.pins import pin_version

        with self.telling_failure():
            choice = self._choice()
            store = LanceHook(self.lance_conn_id).store(self.uri)
            self.link_table(context, store.uri)
            announced = None
            if self.from_event and not choice:
                announced = self._announced(context, store)
            pin = announced or pin_version(store, **choice)
            self._record(context, store)
            store = store.beside(pin.uri)  # a branch has a folder of its own
            if self._since_is_a_task or not templated.is_unset(self.since):
                pin = pin.starting(templated.since(self.since))
            self.log.info("Pinned version %s of %s", pin.version, pin.uri)
            self.lineage = Lineage(inputs=described([(pin, store)]))
            if self.hold:
                self.log.info("Held until %s", hold_version(pin, store, self.hold).isoformat())
        return pinning.signed(pin.to_json(), context, renews=not (announced or pin.chosen))

    def _choice(self) -> dict[str, Any]:
        """Returns the arguments of `pin_version` that are given."""
        choice: dict[str, Any] = {}
        if not templated.is_unset(self.version):
            choice["version"] = self.version
        if not templated.is_unset(self.tag):
            choice["tag"] = str(self.tag).strip()
        if not templated.is_unset(self.asof):
            choice["asof"] = self.asof
        if len(choice) > 1:
            raise JobError(f"Give at most one of version, tag and asof, not {' and '.join(choice)}.")
        if "version" in choice:
            choice["version"] = parse_version(self.version)
        if "asof" in choice:
            choice["asof"] = templated.moment(self.asof, "asof")
        if not templated.is_unset(self.branch):
            choice["branch"] = str(self.branch).strip()
        return choice

    def _record(self, context: Context, store: "Store") -> None:
        """A table that only other programs write gets its page this way."""
        from lance_late_fetch.freshness.status import glance

        with self.recording():
            kept.keep_table(glance(store), Look.PIN, context)

    def _announced(self, context: Context, store: "Store") -> Pin | None:
        """Pins the newest version that the run's events name, among those that no restore has undone."""
        from lance_late_fetch.changes.new_data import is_undone
        from lance_late_fetch.table.pins import is_same_table, pin_version

        announced = assets.announced_pins(context, store.uri)
        if not announced:
            self.log.info("No asset event of this run names a version of %s.", store.uri)
            return None
        for pin in announced:
            if is_same_table(pin, store) and not is_undone(pin, store):
                return replace(pin_version(store, version=pin.version), chosen=False)
        raise JobError(
            f"Version {announced[0].version} of {store.uri}, which this run's event names, was cleaned away or "
            "undone by a restore, or the table was dropped and recreated. Trigger a new run, which pins the "
            "latest version."
        )
