"""Finding the user's functions, and telling how they failed."""

import pkgutil
import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from lance_late_fetch.errors import JobError, LateFetchError, TransientError

_NAME = re.compile(r"[\w.]+:[\w.]+")
_ENGINE = re.compile(r"lance_late_fetch[/\\]")


def checked_name(name: object, what: str) -> str:
    if callable(name):
        raise JobError(
            f"{what} is a function, and the cluster needs its name. Put it in a module of its own, ship that with "
            f'py_files, and give "module:{getattr(name, "__name__", "function")}".'
        )
    if not isinstance(name, str) or not _NAME.fullmatch(name.strip()):
        raise JobError(
            f'{what} is {name!r}. Name it as "module:function", so that the cluster can import it.'
        )
    return name.strip()


def checked_functions(functions: object) -> dict[str, str]:
    """Takes each function under its name in SQL, or a list of those that keep their own names."""
    if isinstance(functions, Mapping):
        return named_functions(functions.items())
    listed = functions if isinstance(functions, list | tuple) else [functions]
    return named_functions((None, each) for each in listed)


def named_functions(pairs: Iterable[tuple[object, object]]) -> dict[str, str]:
    """Takes each function's name in SQL, or None for its own, and its "module:function"."""
    named: dict[str, str] = {}
    for given, function in pairs:
        reference = checked_name(function, f"Function {given}" if given else "An entry of functions")
        name = re.split(r"[:.]", reference)[-1] if given is None else str(given).strip()
        if not name.isidentifier():
            raise JobError(f"SQL cannot call a function named {name!r}. Use letters, digits and underscores.")
        if name.lower() in map(str.lower, named):
            raise JobError(f"Two functions are named {name!r}. Give each a name of its own.")
        named[name] = reference
    return named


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
    cause = f"{type(error).__name__}: {error}".rstrip(": \n")
    text = "".join([f"{what}: {cause}\n", *traceback.format_list(frames)]).rstrip()
    return (TransientError if isinstance(error, OSError | MemoryError) else JobError)(text)
