"""Tables by name, in a directory catalog and through a REST catalog."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lance
import lance_namespace as api
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_lance.assets import lance_asset
from airflow_lance.hooks import LanceHook, options_of
from airflow_lance.operators import LanceMaintenanceOperator
from airflow_lance.sensors import LanceRowsSensor, LanceVersionSensor
from lance_late_fetch import runner
from lance_late_fetch.errors import JobError, StoreError
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import AddColumns, ReplacePartition
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.table import TableRef, clean_uri
from lance_late_fetch.table.catalog import OPTIONS_VARIABLE, TOKEN_VARIABLE, locate
from lance_late_fetch.table.environment import overlaid
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store
from tests.support import runs, s3
from tests.support.catalog import MANAGED, TOKEN, vending_catalog
from tests.support.tasks import connect, context, late_fetch, pin
from tests.support.without_spark import LocalLauncher

PAGES = "catalog://web.pages"


@pytest.fixture
def conn_id(monkeypatch, tmp_path):
    extra = {"catalog": "Dir", "catalog_uri": f"{tmp_path}/", "catalog_options": MANAGED}
    return connect(monkeypatch, conn_type="lance", extra=extra)


@pytest.fixture
def client(tmp_path):
    return api.connect("dir", {"root": str(tmp_path), **MANAGED})


def declared(conn_id, name=PAGES):
    table = LanceHook(conn_id).table(name, declare=True)
    return Store(table, options_of(table))


def rows_of(pinned):
    table = Pin.from_json(pinned).table
    return Counter(
        open_pinned(Pin.from_json(pinned), Store(table, options_of(table))).to_table()["writer"].to_pylist()
    )


def test_missing_target_is_declared_and_a_name_is_pinned_and_waited_for(conn_id, client):
    rows = LanceRowsSensor(task_id="t", uri=PAGES, lance_conn_id=conn_id, partition={"ds": "a"})
    assert not rows.poke(context())
    with pytest.raises(AirflowFailException, match="has no table catalog://web.pages"):
        pin(PAGES, lance_conn_id=conn_id)
    runs.published(declared(conn_id), "one", runs.DAY_A)
    assert lance.dataset(namespace_client=client, table_id=["web", "pages"]).count_rows() == runs.ROWS
    pinned = pin(" CATALOG://web.pages/", lance_conn_id=conn_id)
    sensed = rows.poke(context()).xcom_value
    assert (pinned["name"], Pin.from_json(pinned)) == (PAGES, Pin.from_json(sensed))
    changes = LanceVersionSensor(task_id="t", uri=PAGES, lance_conn_id=conn_id, after=pinned)
    assert not changes.poke(context())
    runs.published(declared(conn_id), "two", {"ds": "b"})
    assert changes.poke(context()).xcom_value["version"] == 2
    assert late_fetch(pinned, PAGES).outlets == [lance_asset(PAGES)]


@pytest.mark.parametrize("moved", ["renamed", "deregistered"])
def test_pin_keeps_its_table_when_the_name_moves_and_nothing_is_written_there(conn_id, client, moved):
    runs.published(old := declared(conn_id), "old", runs.DAY_A)
    pinned, in_flight = pin(PAGES, lance_conn_id=conn_id), runs.staged(old, "late", {"ds": "b"})
    if moved == "renamed":
        client.rename_table(api.RenameTableRequest(id=["web", "pages"], new_table_name="retired"))
    else:
        client.deregister_table(api.DeregisterTableRequest(id=["web", "pages"]))
    runs.published(declared(conn_id), "new", runs.DAY_A)
    assert (rows_of(pinned), rows_of(pin(PAGES, lance_conn_id=conn_id))) == ({"old": 6}, {"new": 6})
    with pytest.raises(JobError, match="no longer leads to"):
        in_flight.commit()
    assert lance.dataset(old.uri).version == 1


@pytest.mark.parametrize("by_name", [False, True])
def test_branch_is_pinned_and_held(conn_id, by_name):
    runs.published(store := declared(conn_id), "main", runs.DAY_A)
    branch = store.head().create_branch("team/dev", 1)
    branch = lance.write_dataset(runs.data("dev", ds="a"), branch, mode="append")
    runs.published(store, "later", runs.DAY_A)
    store.head().tags.create("tried", ("team/dev", 2))
    table = {"uri": PAGES if by_name else store.uri, "lance_conn_id": conn_id}
    pinned = pin(**table, branch="team/dev", hold=timedelta(hours=1))
    assert (rows_of(pinned), pinned["branch"]) == ({"main": 6, "dev": 6}, "team/dev")
    assert pin(**table, tag="tried") == pinned | {"chosen": True}
    assert rows_of(pin(**table, branch="team/dev", version=1)) == {"main": 6}
    assert rows_of(pin(**table, branch="main")) == {"later": 6}
    holds = [each for name, each in store.head().branches.list().items() if "hold" in name]
    assert [(each["parent_branch"], each["parent_version"]) for each in holds] == [("team/dev", 2)]
    with pytest.raises(AirflowFailException, match="no branch 'team/dve'. Did you mean 'team/dev'"):
        pin(**table, branch="team/dve")
    source = Pin.from_json(pinned)
    with pytest.raises(JobError, match="can only be read"):
        Job(Query({"t": source}, "q"), Target(source.table, AddColumns()))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (PAGES, {}, "needs a catalog"),
        (PAGES, {"catalog": "hive"}, "Give dir, rest, glue"),
        (PAGES, {"catalog": "rest"}, "needs the option uri"),
        ("catalog://web/pages", {"catalog": "dir", "catalog.root": "memory://"}, "Put dots between"),
    ],
)
def test_mistakes(name, options, message):
    with pytest.raises(JobError, match=message):
        locate(TableRef(name), options)


def test_vended_keys_are_never_mixed_with_the_connections():
    own = {
        "aws_access_key_id": "a",
        "aws_session_token": "t",
        "aws_region": "r",
        "aws_endpoint": "e",
        "timeout": "1s",
    }
    vended = {"access_key_id": "b", "secret_access_key": "s", "region": "q"}
    assert overlaid("s3", own, vended) == vended | {"aws_endpoint": "e", "timeout": "1s"}


def test_every_commit_goes_through_the_catalog_and_racing_runs_lose_nothing(s3_endpoint, monkeypatch):
    with vending_catalog(s3_endpoint) as catalog:
        conn_id = connect(monkeypatch, **catalog.connection)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda day: runs.published(declared(conn_id), day, {"ds": day}), "abc"))
        store = declared(conn_id)
        runs.published(
            store, "wider", {"ds": "a"}, columns={"more": 1}, target_options={"merge_schema": True}
        )
        options = {"indexes": ["n"], "keep_versions_for": timedelta(0), "purge": True}
        LanceMaintenanceOperator(task_id="t", uri=PAGES, lance_conn_id=conn_id, **options).execute(context())
        assert runs.writers(store) == {("a", "wider"): 6, ("b", "b"): 6, ("c", "c"): 6}
        assert catalog.commits("pages") == list(range(1, store.head().version + 1))
        assert store.head().version > 6


def test_keys_are_renewed_during_a_job_and_kept_secret(s3_endpoint, monkeypatch):
    with vending_catalog(s3_endpoint, key_seconds=2) as catalog:
        conn_id = connect(monkeypatch, **catalog.connection)
        runs.published(source := declared(conn_id), "one", runs.DAY_A)
        opened, _ = source.head(), source.files

        def slow(sources):
            time.sleep(2.1)
            assert source.list("data")
            return opened.to_table()

        target = declared(conn_id, "catalog://web.copy")
        query = Query({"t": Pin.from_json(pin(PAGES, lance_conn_id=conn_id))}, "q")
        job = Job(query, Target(target.table, ReplacePartition(runs.DAY_A)))
        assert runner.run(job, job.credentials(options_of), LocalLauncher(query=slow)).rows == 6
        assert [request for request in catalog.store.seen if request.refuse] == []

        catalog.store.rule = lambda request: setattr(request, "refuse", 403)
        with pytest.raises(
            JobError, match="Access was refused to the keys for catalog://web.copy"
        ) as refused:
            target.list("data")
        assert "x-amz-security-token" in str(refused.value)
        assert "dummy-vended" not in str(refused.value) + repr(target) + str(job.to_json())


def test_table_that_moves_among_200_is_looked_for_in_a_few_calls(s3_endpoint, monkeypatch):
    with vending_catalog(s3_endpoint) as catalog:
        conn_id = connect(monkeypatch, **catalog.connection)
        runs.published(store := declared(conn_id), "old", runs.DAY_A)
        pinned = pin(PAGES, lance_conn_id=conn_id)
        catalog.listed_too = ["pages2", *(f"table_{number}" for number in range(199))]
        catalog.forbidden = {"web$pages2"}

        def look_ups():
            return [request for request in catalog.seen if "/version/" not in request.path]

        catalog.client.rename_table(api.RenameTableRequest(id=["web", "pages"], new_table_name="pages_old"))
        catalog.seen.clear()
        assert rows_of(pinned) == {"old": 6}
        assert len(look_ups()) <= 6

        catalog.client.deregister_table(api.DeregisterTableRequest(id=["web", "pages_old"]))
        catalog.store.rule = None
        own_keys = store.options | s3.storage_options(catalog.store.endpoint)
        catalog.seen.clear()
        assert Store(store.table, own_keys | {"catalog.header.x-process": "new"}).head().count_rows() == 6
        assert len(look_ups()) == 5

        catalog.store.rule = catalog.check_key
        with pytest.raises(JobError, match="own keys, since catalog://web.pages leads there no more"):
            Store(store.table, own_keys).head()


@pytest.mark.parametrize("spelling", ["file:{}", "file://{}", "FILE:{}/", "file://localhost{}"])
def test_file_uri_is_a_path(spelling):
    assert clean_uri(spelling.format("/my%20lake/t.lance")) == "/my lake/t.lance"


class Wrapped(api.LanceNamespace):
    """A namespace of the user's own, whose default location is not to be trusted."""

    def __init__(self, folder, **_):
        self.inner = api.connect("dir", {"root": folder})

    def namespace_id(self):
        return "wrapped"

    def describe_table(self, request):
        return self.inner.describe_table(request)


def test_class_of_the_users_own_declares_nothing_without_a_root(tmp_path):
    options = {"catalog": f"{__name__}.Wrapped", "catalog.folder": str(tmp_path)}
    with pytest.raises(JobError, match="Set the catalog option root"):
        locate(TableRef("catalog://pages"), options, declare=True)


def test_catalog_that_refuses_or_is_down(s3_endpoint, monkeypatch):
    with vending_catalog(s3_endpoint) as catalog:
        with pytest.raises(JobError, match="Access was refused by the catalog") as refused:
            Store.at(PAGES, catalog.options | {"catalog.header.Authorization": "Bearer dummy-wrong"})
        assert "dummy-wrong" not in str(refused.value)
        monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
        options = {"catalog": "rest", "catalog.uri": catalog.endpoint}
        assert locate(TableRef(PAGES), options, declare=True).name == PAGES
        monkeypatch.setenv(OPTIONS_VARIABLE, '{"header.x-tenant": "research", "uri": "ignored"}')
        Store.at(PAGES, options)
        assert catalog.seen[-1].headers["x-tenant"] == "research"
        catalog.answer = lambda _: (503, {"content-length": 0}, b"")
        with pytest.raises(StoreError, match="Cannot look up catalog://web.pages"):
            Store.at(PAGES, options)
