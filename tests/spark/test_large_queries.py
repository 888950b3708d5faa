"""Planning makes few calls to the JVM however large the query is, and no size ends in an internal error."""

import pyarrow as pa
import pytest
from py4j.clientserver import ClientServerConnection
from py4j.protocol import MEMORY_COMMAND_NAME

from lance_late_fetch.errors import JobError
from tests.support.engine import crawl, page


@pytest.fixture
def calls(monkeypatch):
    counted = []
    send = ClientServerConnection.send_command

    def count_and_send(connection, command):
        # Py4J releases the objects of earlier tests too, in a thread of its own and at any moment.
        if not command.startswith(MEMORY_COMMAND_NAME):
            counted.append(command[0])
        return send(connection, command)

    monkeypatch.setattr(ClientServerConnection, "send_command", count_and_send)
    return counted


@pytest.mark.slow
def test_union_of_500_branches(engine, tmp_path):
    branches, source = [f"SELECT id, html FROM t WHERE id = {n}" for n in range(500)], crawl(tmp_path / "t")
    assert engine.explain(" UNION ALL ".join(branches), t=source).late_columns == ["t.html"]
    # Running them all would take a minute, for a Python task each.
    assert engine.result(" UNION ALL ".join(branches[:25]), t=source).sort_by("id") == source.to_table(
        ["id", "html"]
    )


@pytest.mark.parametrize(
    ("sql", "ids"),
    [
        (f"SELECT {' + '.join(['id'] * 500)} AS id, html FROM t WHERE id < 2", [0, 500]),
        (f"SELECT {' + '.join(['length(html)', *['id'] * 499])} AS id, html FROM t WHERE id = 1", [900]),
        (f"SELECT * FROM t WHERE {' OR '.join(f'id = {n}' for n in range(18, 518))}", [18, 19]),
        (f"SELECT * FROM t WHERE {' AND '.join(f'id != {n}' for n in range(2, 502))}", [0, 1]),
    ],
    ids=["sum", "sum of lengths", "or", "and"],
)
def test_500_terms(engine, tmp_path, sql, ids):
    assert sorted(engine.result(sql, t=crawl(tmp_path / "t"))["id"].to_pylist()) == ids


@pytest.mark.parametrize("subject", ["id", "length(html)"])
def test_in_list_of_50000_values(engine, tmp_path, calls, subject):
    explanation = engine.explain(
        f"SELECT * FROM t WHERE {subject} IN {tuple(range(50_000))}", t=crawl(tmp_path / "t")
    )
    assert (explanation.late_columns, len(calls) < 5000) == (["t.html"], True)


@pytest.mark.parametrize(
    ("sql", "most_calls"),
    [
        ("SELECT * FROM t ORDER BY md5(html)", 5_000),
        ("SELECT DISTINCT * FROM t", 10_000),
        ("SELECT c7 FROM t", 15_000),
    ],
)
def test_2000_columns(engine, calls, sql, most_calls):
    columns = {f"c{n}": [n, 1] if n % 2 else ["a", "b"] for n in range(2000)}
    engine.explain(sql, t=engine.table(pa.table(columns | {"html": [page(1), page(2)]})))
    assert len(calls) < most_calls


def test_query_that_is_too_deep_for_spark_is_refused_for_good(engine, tmp_path):
    with pytest.raises(JobError, match="(?i)too deeply|too complex"):
        engine.explain(f"SELECT {' + '.join(['id'] * 30_000)} FROM t", t=crawl(tmp_path / "t"))
