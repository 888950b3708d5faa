"""The record that maintenance keeps of the versions that it removes.

Each cleanup writes one file. That file also lists the oldest version that stayed, which ties it to the table
itself or to the next file. A file that is tied to neither belongs to a dropped table, and is ignored.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from lance_late_fetch.table import layout
from lance_late_fetch.table.effects import Commit, Effect
from lance_late_fetch.table.store import Store


def record_cleanup(store: Store, removed: Iterable[Commit], kept: Commit) -> None:
    path = layout.cleaned_history(kept.version, kept.id)
    # An earlier cleanup may have kept the same version, if this one removes only versions that were held.
    rows = (store.read_json(path) or {}).get("commits", [])
    rows += [[c.version, c.id, c.effect.value, c.parent, c.attempt_id] for c in (*removed, kept)]
    store.write_json(path, {"format": 2, "commits": rows})


class CleanedHistory:
    """Reads the record from its newest file backwards, only as far as it is asked."""

    def __init__(self, store: Store, live_commit: Callable[[int], Commit | None]) -> None:
        self._store, self._live_commit = store, live_commit
        self._commits: dict[int, Commit] = {}

    def commit(self, version: int) -> Commit | None:
        self._read_back_to(version)
        if version in self._commits:
            return self._commits[version]
        erased = self._erased
        if erased and erased["last_added"] < version <= erased["kept"]:
            # Format 1 tells only that these versions added no row.
            return Commit(version, None, Effect.EDITED, version - 1)
        return None

    def latest_before(self, version: int, after: int) -> int:
        """Returns the highest recorded version between the two, or else `after`."""
        self._read_back_to(after)
        known = [*self._commits, *([self._erased["kept"]] if self._erased else [])]
        return max((number for number in known if after < number < version), default=after)

    def existed_at(self, moment: str) -> bool:
        """Whether the record of format 1 shows that this very table had been created by then."""
        created = self._erased.get("created_at")
        return created is not None and datetime.fromisoformat(created) <= datetime.fromisoformat(moment)

    @cached_property
    def _unread(self) -> list[tuple[int, str]]:
        return sorted(
            filter(None, map(layout.parse_cleaned_history, self._store.list(layout.CLEANED_HISTORY)))
        )

    def _read_back_to(self, version: int) -> None:
        while self._unread and self._unread[-1][0] >= version:
            kept, commit_id = self._unread.pop()
            if self._is_tied(kept, commit_id):
                data = self._store.read_json(layout.cleaned_history(kept, commit_id)) or {}
                for number, id_, effect, parent, attempt_id in (
                    data["commits"] if data.get("format") == 2 else ()
                ):
                    known = effect in {each.value for each in Effect}
                    self._commits[number] = Commit(
                        number, id_, Effect(effect if known else "unknown"), parent, attempt_id
                    )

    def _is_tied(self, version: int, commit_id: str | None) -> bool:
        commit = self._live_commit(version) or self._commits.get(version)
        return commit is not None and commit.id == commit_id

    @cached_property
    def _erased(self) -> dict[str, Any]:
        """The record of format 1, if it is of this table."""
        data = self._store.read_json(layout.ERASED)
        if data:
            self._read_back_to(data["kept"])
        return data if data and self._is_tied(data["kept"], data["commit_id"]) else {}
