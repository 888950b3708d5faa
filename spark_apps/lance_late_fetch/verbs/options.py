"""How a verb declares an option, and how each kind of option is read."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import timedelta
from enum import Enum, auto
from typing import Any, Self

from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.spec.calls import CallLimits, Calls
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.maintenance import Index
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.partition_lists import parse_partitions
from lance_late_fetch.spec.pin import parse_version
from lance_late_fetch.spec.query import names
from lance_late_fetch.spec.values import partition_values
from lance_late_fetch.user_code import checked_code, named_functions


class Kind(Enum):
    """What an option holds. The operators and the commands each know how their users write every kind."""

    FLAG = auto()
    TEXT = auto()
    #: One of the option's `choices`.
    CHOICE = auto()
    SQL = auto()
    NAMES = auto()
    VERSION = auto()
    DURATION = auto()
    PARAMETERS = auto()
    #: Keyword arguments for Lance.
    SETTINGS = auto()
    PARTITION = auto()
    PARTITIONS = auto()
    CODE = auto()
    FUNCTIONS = auto()
    CHECKS = auto()
    CALLS = auto()
    NEW_TABLE = auto()
    INDEXES = auto()
    # These four need a store, so whoever calls the verb turns them into pins and TableRefs.
    SOURCES = auto()
    PIN = auto()
    #: A table that must exist.
    TABLE = auto()
    #: A table that is created if it is missing.
    TARGET = auto()


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    help: str
    #: MISSING if it must be given.
    default: Any
    #: False for what belongs to the job's code, which a scheduler does not fill in for each run.
    is_templated: bool = True
    choices: Sequence[str] = ()

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    def read(self, value: Any) -> Any:
        """Checks a value, and returns it in the one form that the verb works with."""
        if value is None and self.default is None:
            return None
        reader = _READERS.get(self.kind)
        if reader:
            return reader(self, value)
        return value


def option(
    kind: Kind, help: str, default: Any = MISSING, *, templated: bool = True, choices: Sequence[str] = ()
) -> Any:
    """Declares a field of a verb."""
    return field(
        default=default, metadata={"kind": kind, "help": help, "is_templated": templated, "choices": choices}
    )


@dataclass(frozen=True, kw_only=True)
class Verb:
    """Its docstring is what users read about it."""

    @classmethod
    def options(cls) -> list[Option]:
        """In the order in which they are read. The table comes last, because a catalog may then declare it."""
        declared = [Option(f.name, default=f.default, **f.metadata) for f in fields(cls) if f.metadata]
        return sorted(declared, key=lambda each: each.kind is Kind.TARGET)

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> None:
        """Refuses options that do not go together. It gets them unread, and no template is among them."""

    @classmethod
    def of(
        cls, given: Mapping[str, Any], convert: Callable[[Option, Any], Any] = lambda _, value: value
    ) -> Self:
        """Reads the options as users give them. `convert` first turns each into a plain value of its kind."""
        known = [each.name for each in fields(cls)]
        for name in given.keys() - known:
            raise TypeError(f"There is no option {name!r}. {choices(name, known)}")
        values = dict(given)
        for each in cls.options():
            if each.name not in given and each.is_required:
                raise TypeError(f"The option {each.name!r} must be given. {each.help}")
            if each.kind is Kind.TARGET:
                cls.check(values)
            if each.name in given:
                values[each.name] = each.read(convert(each, given[each.name]))
            else:
                values[each.name] = each.default
        cls.check(values)
        return cls(**values)

    @classmethod
    def keyword_parameters(cls) -> list[inspect.Parameter]:
        """Returns the options as keyword parameters, for a signature."""
        parameters = []
        for each in cls.options():
            if each.is_required:
                default = inspect.Parameter.empty
            else:
                default = each.default
            parameters.append(inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=default))
        return parameters


def _flag(option: Option, value: Any) -> bool:
    if value not in (True, False, None):
        raise JobError(f"{option.name} is {value!r}. Give True or False.")
    return bool(value)


def _text(option: Option, value: Any) -> str:
    return str(value)


def _choice(option: Option, value: Any) -> str:
    chosen = str(value).strip().lower()
    if chosen not in option.choices:
        raise JobError(f"{option.name} is {value!r}. Give one of {', '.join(option.choices)}.")
    return chosen


def _names(option: Option, value: Any) -> tuple[str, ...]:
    given = names(str(value) if value is True and option.choices else value or ())
    if option.is_required and not given:
        raise JobError(f"{option.name} is empty. Name at least one column.")
    if option.choices:
        # People write "out of date" as out_of_date too, and several names as one text.
        listed = [name for each in given for name in str(each).split(",")]
        return tuple(_choice(option, re.sub("[-_]", " ", name)) for name in listed)
    return given


def _duration(option: Option, value: Any) -> timedelta | None:
    if value is not None and not (isinstance(value, timedelta) and value >= timedelta(0)):
        raise JobError(f"{option.name} is {value!r}. Give a timedelta.")
    return value


def _functions(option: Option, value: Any) -> Mapping[str, Any]:
    """Takes each function under its name in SQL, or a list of those that keep their own names."""
    if isinstance(value, Mapping):
        return named_functions(value.items())
    return named_functions((None, each) for each in _listed(value))


def _checks(option: Option, value: Any) -> Checks:
    if not isinstance(value, Checks):
        raise JobError(
            f"checks is of type {type(value).__name__}. Give checks=Checks(min_rows=1), for example."
        )
    return value.rendered()


def _calls(option: Option, value: Any) -> CallLimits:
    if not isinstance(value, Calls):
        raise JobError(
            f"calls is of type {type(value).__name__}. Give calls=Calls(batch_rows=64), for example."
        )
    return value.rendered()


def _new_table(option: Option, value: Any) -> NewTable:
    if not isinstance(value, NewTable):
        raise TypeError(f"new_table is a {type(value).__name__}. Give NewTable(schema=...).")
    return value


def _listed(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    return [value]


_READERS: dict[Kind, Callable[[Option, Any], Any]] = {
    Kind.FLAG: _flag,
    Kind.TEXT: _text,
    Kind.CHOICE: _choice,
    Kind.NAMES: _names,
    Kind.VERSION: lambda _, value: parse_version(value),
    Kind.DURATION: _duration,
    Kind.PARTITION: lambda _, value: partition_values(value),
    Kind.PARTITIONS: lambda _, value: parse_partitions(value),
    Kind.CODE: lambda option, value: checked_code(value, option.name),
    Kind.FUNCTIONS: _functions,
    Kind.CHECKS: _checks,
    Kind.CALLS: _calls,
    Kind.NEW_TABLE: _new_table,
    Kind.INDEXES: lambda _, value: list(map(Index.of, _listed(value))),
}
