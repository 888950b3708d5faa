"""Sensors that wait for data in a Lance table, and return the pin of the version that has it."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue, XComArg
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowFailException

from airflow_lance import pinning, templated
from airflow_lance.operators.base import LanceOperator
from airflow_lance.triggers import LanceSensorTrigger, look, state_key
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.table import clean_uri
from lance_late_fetch.spec.values import partition_text, partition_values

__all__ = ["LanceRowsSensor", "LanceVersionSensor"]


class _LanceSensor(LanceOperator, BaseSensorOperator):
    template_fields: Sequence[str] = ("uri", "lance_conn_id")

    def __init__(
        self,
        *,
        uri: str,
        lance_conn_id: str | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.uri = uri
        self.lance_conn_id = lance_conn_id
        self.deferrable = deferrable
        self._seen: Pin | None = None
        self.declare_tables(kwargs, reads=[uri])

    def _start(self, context: Context) -> Pin | None:
        """Returns the version whose rows do not count as new data."""
        return None

    def _wanted(self) -> dict[str, Any] | None:
        return None

    def poke(self, context: Context) -> PokeReturnValue:
        with templated.failing_at_once():
            seen = self._seen or self._start(context)
            wanted = self._wanted()
            self._seen, is_there = look(self.uri, self.lance_conn_id, seen, wanted)
        if self._seen and is_there:
            self.log.info("Version %s of %s has the data.", self._seen.version, self._seen.uri)
            return PokeReturnValue(True, pinning.signed(self._seen.to_json(), context))
        self.log.info(
            "Waiting for %s, %s.",
            self.uri,
            f"at version {self._seen.version}" if self._seen else "which does not exist yet",
        )
        # From here, so that the first look has the base class's soft_fail and silent_fail.
        if self.deferrable:
            trigger = LanceSensorTrigger(
                uri=clean_uri(self.uri),
                lance_conn_id=self.lance_conn_id,
                poll_interval=self.poke_interval,
                seen=self._seen.to_json() if self._seen else None,
                wanted=wanted,
            )
            self.defer(
                trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout)
            )
        return PokeReturnValue(False)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        if "error" in event:
            raise AirflowFailException(event["error"])
        self.log.info("Version %s of %s has the data.", event["pin"]["version"], event["pin"]["uri"])
        return pinning.signed(event["pin"], context)


class LanceVersionSensor(_LanceSensor):
    """Waits for a version in which rows were added, removed or changed. Returns its pin.

    :param uri: The table. It need not exist yet. (templated)
    :param lance_conn_id: Its connection. Local paths need none. (templated)
    :param after: A version or a pin. The default is the latest version when the sensor first looked. (templated)
    :param deferrable: Waits in the triggerer, without a worker slot.
    """

    template_fields: Sequence[str] = (*_LanceSensor.template_fields, "after")

    def __init__(self, *, after: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.after = after
        self._after_is_a_task = isinstance(after, XComArg)

    def _start(self, context: Context) -> Pin | None:
        uri = clean_uri(self.uri)
        if self._after_is_a_task or not templated.is_unset(self.after):
            after = templated.version_or_pin(self.after, "after")
            if isinstance(after, Pin) and uri not in (after.uri, after.name):
                raise JobError(f"after is a pin of {after.uri}. Give one of {uri}.")
            if isinstance(after, Pin):
                return after
            if not after:
                return None
            return Pin(uri, after)
        # Kept over reschedules and retries, so that a version which came between them is not missed.
        store = context["task_state_store"]
        key = state_key("lance_first_seen", uri)
        first = store.get(key)
        if not isinstance(first, dict):
            latest, _ = look(uri, self.lance_conn_id, None, None)
            store.set(key, first := latest.to_json() if latest else {})
        if not first:
            return None
        return Pin.from_json(first)


class LanceRowsSensor(_LanceSensor):
    """Waits until the table has certain rows. Returns the pin of a version that has them.

    :param uri: The table. It need not exist yet. (templated)
    :param lance_conn_id: Its connection. Local paths need none. (templated)
    :param partition: Column values that the rows have. They are compared as values, not as SQL. (templated)
    :param filter: A condition in Lance's SQL that the rows meet. (templated)
    :param min_rows: How many such rows. (templated)
    :param deferrable: Waits in the triggerer, without a worker slot.
    """

    template_fields: Sequence[str] = (*_LanceSensor.template_fields, "partition", "filter", "min_rows")

    def __init__(
        self,
        *,
        partition: Mapping[str, Any] | None = None,
        filter: str | None = None,
        min_rows: int | str = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.partition = partition
        self.filter = filter
        self.min_rows = min_rows

    def _wanted(self) -> dict[str, Any]:
        if not str(self.min_rows).strip().isdecimal() or int(self.min_rows) < 1:
            raise JobError(f"min_rows is {self.min_rows!r}. Give a whole number from 1.")
        condition = self.filter and self.filter.strip().rstrip(";")
        if self.filter is not None and templated.is_unset(condition):
            raise JobError(f"The filter is {self.filter!r}. Give a condition, or leave it out.")
        values = partition_values(self.partition)
        return {
            "partition": {column: partition_text(value) for column, value in values.items()},
            "filter": condition,
            "min_rows": int(self.min_rows),
        }
