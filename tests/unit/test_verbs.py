"""The library, the operators and the commands offer the same verbs, with the same options."""

import inspect
from dataclasses import make_dataclass

import pytest

import lance_late_fetch
from airflow_lance import operators
from airflow_lance.cli.commands import main
from airflow_lance.flags import flag_of
from lance_late_fetch import verbs
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec import modes
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.verbs import VERBS, Kind

#: What a verb may lack, and why.
LEFT_OUT = {
    ("history", "operator"): "A task has its own receipt, and the table's page lists the recent runs.",
}
#: The commands that are no verb, and why.
OTHER_COMMANDS = {
    "explain": "It publishes nothing. The library has it too.",
    "preview": "In the library, a DataFrame shows its own rows.",
    "bundle": "The operators' staging_uri. The library runs in the Spark session that it is given.",
    "receipt": "LanceReceiptOperator.",
    "demo": "It is for trying the product.",
}
#: The operators that are no verb, and why.
OTHER_OPERATORS = {
    "LanceSnapshotOperator": "The commands have --pin, and the library has read.",
    "LanceReceiptOperator": "The command receipt.",
}
NAMES_THE_TABLE = (Kind.TABLE, Kind.TARGET, Kind.PIN)
#: Each of these has several flags. The first stands for them here.
FIRST_FLAGS = {
    Kind.SOURCES: "--source",
    Kind.CHECKS: "--min-rows",
    Kind.CALLS: "--batch-rows",
    Kind.NEW_TABLE: "--stable-row-ids",
    Kind.PIN: "--pin",
}
OPERATORS = {name: getattr(operators, name) for name in operators.__all__ if name.endswith("Operator")}


def command_name(verb_name):
    return {"publish": "run"}.get(verb_name, verb_name.replace("_", "-"))


@pytest.mark.parametrize("name", VERBS)
def test_library_has_the_verb_and_its_options(name):
    taken = inspect.signature(getattr(lance_late_fetch, name)).parameters
    wanted = {"uri" if each.kind in NAMES_THE_TABLE else each.name for each in VERBS[name].options()}
    assert wanted <= taken.keys()
    assert name in lance_late_fetch.__all__


@pytest.mark.parametrize("name", VERBS)
def test_an_operator_has_the_verb_and_its_options(name):
    found = [each for each in OPERATORS.values() if getattr(each, "verb", None) is VERBS[name]]
    assert len(found) == ((name, "operator") not in LEFT_OUT)
    for operator in found:
        assert {each.name for each in VERBS[name].options()} <= inspect.signature(
            operator.__init__
        ).parameters.keys()


@pytest.mark.parametrize("name", VERBS)
def test_a_command_has_the_verb_and_its_options(name):
    flags = {flag for parameter in main.commands[command_name(name)].params for flag in parameter.opts}
    wanted = {
        "uri" if each.kind is Kind.TABLE else FIRST_FLAGS.get(each.kind) or flag_of(each)
        for each in VERBS[name].options()
    }
    assert wanted <= flags


def test_every_command_and_operator_is_a_verb():
    assert main.commands.keys() - set(map(command_name, VERBS)) == OTHER_COMMANDS.keys()
    others = {name for name, each in OPERATORS.items() if getattr(each, "verb", None) not in VERBS.values()}
    assert others == OTHER_OPERATORS.keys()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"job": "tests.steps.dedupe"}, JobError, 'Name it as "module:function"'),
        ({"sql": "SELECT 1", "requre_late": "html"}, TypeError, "no option 'requre_late'.*require_late"),
        ({"sql": "SELECT 1", "functions": ["a:f", "b:F"]}, JobError, "Two functions are named"),
    ],
)
def test_wrong_option_is_named(given, error, message):
    with pytest.raises(error, match=message):
        verbs.DryRun.of(given)


def test_field_of_a_mode_that_no_option_sets_is_an_error(monkeypatch):
    grown = make_dataclass("Grown", [("forgotten", bool, False)], bases=(modes.Overwrite,), frozen=True)
    monkeypatch.setattr(modes, "Overwrite", grown)
    verb = verbs.Publish(sources={}, sql="q", target_uri=TableRef("/t"), overwrite=True, target_as="t")
    with pytest.raises(AttributeError, match="forgotten"):
        verb.to_job()
