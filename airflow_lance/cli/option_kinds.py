"""Two kinds of options that click lacks: NAME=VALUE, and a group that makes one argument."""

import inspect
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import click


def pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in values:
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE.")
        if name.strip() in found:
            raise click.BadParameter(f"{name!r} is given twice.")
        found[name.strip()] = value
    return found


def pair_option(*names: str, metavar: str, help: str, required: bool = False) -> Callable[[Any], Any]:
    return click.option(*names, metavar=metavar, help=help, required=required, multiple=True, callback=pairs)


Command = Callable[..., None]


def grouped(
    name: str, build: Callable[..., Any], *options: Callable[[Any], Any]
) -> Callable[[Command], Command]:
    """Adds options to a command, which gets what `build` makes of them as its argument `name`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_group(**given: Any) -> None:
            group = build(**{key: given.pop(key) for key in inspect.signature(build).parameters})
            command(**given, **{name: group})

        return reduce(lambda decorated, option: option(decorated), reversed(options), with_group)

    return decorate
