"""The order of a target's runs. It is kept in the target, so no clock has a say in it.

At its first try, a run takes a ticket with a number above all that it sees. Its retries find that ticket again.
Two runs that start at the same moment may get one number. Then the first to commit counts as the later.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table import layout
from lance_late_fetch.table.layout import ReceiptName, Ticket
from lance_late_fetch.table.store import Store


def take_place(store: Store, attempt: Attempt, *, anew: bool = False) -> Attempt:
    """Returns the attempt with its run's place in the order. With `anew`, it goes to the front in any case."""
    tickets, key = _tickets(store), attempt.id if anew else attempt.order_key or attempt.run_key
    ticket = next((each for each in tickets if each.order_key == key), None)
    if ticket is None:
        taken = [ReceiptName.parse(path).sequence for path in store.list(layout.RECEIPTS)]
        taken += [each.sequence for each in tickets]
        # A try that was stalled until after its task's next try must not come after that one.
        later = [
            t.sequence
            for t in tickets
            if t.task_key == attempt.task_key and t.try_number > attempt.try_number
        ]
        sequence = min([] if anew else later, default=max(taken, default=0) + 1)
        ticket = Ticket(sequence, key, attempt.task_key, attempt.try_number, attempt.id, attempt.is_cleared)
        store.write_json(ticket.path, {})
    return replace(attempt, sequence=ticket.sequence, is_cleared=ticket.is_cleared)


@contextlib.contextmanager
def leaving_no_trace_if_refused(store: Store, attempt: Attempt) -> Iterator[None]:
    """Gives back the ticket that this attempt took, if its run ends with an error after which no retry comes."""
    try:
        yield
    except JobError:
        if not attempt.is_always_retried:
            with contextlib.suppress(LateFetchError):
                for ticket in _tickets(store):
                    if ticket.attempt_id == attempt.id:
                        store.delete(ticket.path)
            _remove_if_empty(store)
        raise


def is_later(other: Receipt, mine: Receipt) -> bool:
    """Whether a run that has committed comes after mine."""
    if other.task_key == mine.task_key and other.try_number != mine.try_number:
        return other.try_number > mine.try_number
    return other.sequence >= mine.sequence


def _tickets(store: Store) -> list[Ticket]:
    return sorted(filter(None, map(Ticket.parse, store.list(layout.ORDER))))


def _remove_if_empty(store: Store) -> None:
    """Removes the folders that a ticket has left on a file system."""
    if store.is_local and not Path(store.uri, layout.RECEIPTS).exists():
        with contextlib.suppress(OSError):
            for folder, _, _ in os.walk(Path(store.uri, layout.FOLDER), topdown=False):
                Path(folder).rmdir()
            Path(store.uri).rmdir()
