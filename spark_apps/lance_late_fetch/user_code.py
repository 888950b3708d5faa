"""Finding the user's functions, and telling how they failed."""

import pkgutil
import re
import traceback
from typing import Any

from lance_late_fetch.errors import JobError, LateFetchError, TransientError

_NAME = re.compile(r"[\w.]+:[\w.]+")
_ENGINE = re.compile(r"lance_late_fetch[/\\]")


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
        raise JobError(
            f'{what} is {name!r}. Name it as "module:function", so that the cluster can import it.'
        )
    return name.strip()


def load(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise JobError(
            f"Cannot load {name}: {error}. Ship your module with py_files, and install what it imports "
            "on the driver and the workers."
        ) from None


def failure(what: str, error: Exception) -> LateFetchError:
    """Returns an error with the user's part of the traceback. Only a fault of the machine is worth a retry."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not _ENGINE.search(frame.filename)
    ]
    text = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
    return (TransientError if isinstance(error, OSError | MemoryError) else JobError)(f"{what}:\n{text}")
