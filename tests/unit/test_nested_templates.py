"""An option's value may be an object that has templates of its own."""

from unittest.mock import Mock

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_lance import operators
from airflow_lance.operators import Calls, Checks, Files, LanceBackfillOperator, days

#: Each returns an operator's arguments, with a value in such an object, and how to get that value back.
PLACES = {
    "Calls": lambda value: ({"calls": Calls(batch_rows=value)}, lambda task: task.calls.batch_rows),
    "Checks": lambda value: ({"checks": Checks(min_rows=value)}, lambda task: task.checks.min_rows),
    "Files": lambda value: ({"sources": {"t": Files(value, "json")}}, lambda task: task.sources["t"].uri),
    "days": lambda value: ({"partitions": {"ds": days(value, "")}}, lambda task: task.partitions["ds"].first),
    "days in a list": lambda value: (
        {"partitions": {"ds": [days(value, "")]}},
        lambda task: task.partitions["ds"][0].first,
    ),
}


def backfill(**arguments):
    defaults = {"sources": {"t": "/a.parquet"}, "partitions": {"ds": ["a"]}, "sql": "q", "target_uri": "/t"}
    return LanceBackfillOperator(task_id="job", name="job", **defaults | arguments)


def test_every_such_class_is_tried():
    exported = {name: getattr(operators, name) for name in operators.__all__ if not name.endswith("Operator")}
    assert {name for name, each in exported.items() if hasattr(each, "template_fields")} <= PLACES.keys()


@pytest.mark.parametrize("place", PLACES)
def test_each_run_renders_its_own_value(place):
    arguments, value_in = PLACES[place]("/{{ ds }}")
    with DAG("d"):
        task = backfill(**arguments)
    for ds in ("1", "2"):
        run = task.prepare_for_execution()
        run.render_template_fields({"ds": ds})
        assert value_in(run) == f"/{ds}"


@pytest.mark.parametrize("place", PLACES)
def test_task_waits_for_an_output_in_it(place):
    with DAG("d"):
        arguments, _ = PLACES[place](EmptyOperator(task_id="choose").output)
        assert backfill(**arguments).upstream_task_ids == {"choose"}


def test_mapped_task_refuses_an_output_that_it_does_not_wait_for():
    with DAG("d"):
        choose = EmptyOperator(task_id="choose")
        given = {"sources": {"t": "/a.parquet"}, "partitions": {"ds": ["a"]}, "target_uri": "/t"}
        partial = LanceBackfillOperator.partial(task_id="job", checks=Checks(min_rows=choose.output), **given)
        mapped = partial.expand(sql=["q"])

    def rendered():
        task = mapped.unmap({"sql": "q"})
        task.render_template_fields({"ti": Mock(**{"xcom_pull.return_value": 5})})
        return task

    with pytest.raises(AirflowFailException, match="uses the output of choose, but does not wait"):
        rendered()
    choose >> mapped
    assert rendered().checks.min_rows == 5
