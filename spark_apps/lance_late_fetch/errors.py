"""The two kinds of failure: one that a retry cannot mend, and one that it may."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

#: Lance raises each of these when a store fails.
STORE_ERRORS = (OSError, ValueError, RuntimeError)

_RUST_LOCATION = re.compile(r",? (?:location: )?/\S+\.rs:\d+:\d+")


class LateFetchError(Exception):
    """A failure whose message names the cause."""

    retryable = True


class JobError(LateFetchError):
    """The job or its data is wrong, so a retry would fail the same way."""

    retryable = False


class TransientError(LateFetchError):
    """The store, the cluster or another writer got in the way."""


def brief(error: BaseException) -> str:
    """A library's message without the Rust source locations that Lance appends."""
    return _RUST_LOCATION.sub("", str(error)).strip() or type(error).__name__


def choices(wanted: str, known: Iterable[str]) -> str:
    """A sentence that offers what exists in place of a name that does not."""
    names = list(known)
    close = get_close_matches(wanted, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(names[:30]) or 'none'}."
