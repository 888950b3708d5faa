"""Secrets stay secret, a connection is not mixed with the machine's identity, and errors are told apart."""

import base64
import json
import os

import lance
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_lance.hooks import LanceHook
from lance_late_fetch.errors import JobError, LateFetchError, StoreError
from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.runs import ROWS, published, writers
from tests.support.tasks import connect, lake_connection, pin

A = {"ds": "a"}
KEY = base64.b64encode(b"a dummy key of thirty-two bytes!").decode()


def refuse(proxy, status=403, only=lambda request: True):
    proxy.rule = lambda request: setattr(request, "refuse", status if only(request) else None)


def connected(monkeypatch, uri, **fields):
    fields["extra"] = {"client_max_retries": "0", **fields.get("extra", {})}
    return LanceHook(connect(monkeypatch, **{"conn_type": "lance"} | fields)).store(uri)


@pytest.mark.parametrize("name", ["aws_sse_customer_key_base64", "sse_customer_secret"])
def test_key_that_the_store_quotes_is_masked(monkeypatch, proxy, proxied, name):
    store = connected(monkeypatch, proxied.uri, **lake_connection(proxy.endpoint, **{name: KEY}))
    refuse(proxy, only=lambda request: request.method == "PUT")
    with pytest.raises(JobError, match="customer-key") as failure:
        store.write_json("file", {})
    assert proxy.seen[-1].headers["x-amz-server-side-encryption-customer-key"] == KEY
    assert KEY not in str(failure.value)


@pytest.fixture
def machine(monkeypatch, s3_endpoint):
    """The worker's own identity and endpoint."""
    with s3.Proxy(s3_endpoint) as own:
        variables = {
            "ACCESS_KEY_ID": "machine",
            "SECRET_ACCESS_KEY": "machine-key",
            "SESSION_TOKEN": "machine-token",
        }
        for name, value in (
            variables | {"ENDPOINT_URL_S3": own.endpoint, "ALLOW_HTTP": "true", "REGION": "us-east-1"}
        ).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield own


def identities(proxy):
    return {
        (
            r.headers["authorization"].partition("=")[2].partition("/")[0],
            r.headers.get("x-amz-security-token"),
        )
        for r in proxy.seen
    }


def test_connection_with_keys_uses_nothing_of_the_machines(monkeypatch, proxy, proxied, machine):
    store = connected(monkeypatch, proxied.uri, host=proxy.endpoint, login="own", password="own-key")
    published(store, "first", A)
    published(store, "second", A)
    assert (identities(proxy), machine.seen) == ({("own", None)}, [])

    keyless = Store.at(proxied.uri)
    with store.access("read"):
        assert keyless.head().count_rows() == ROWS
    assert lance.dataset(proxied.uri).count_rows() == ROWS  # the variables are back for the user's own code
    assert identities(machine) == {("machine", os.environ["AWS_SESSION_TOKEN"])}


def test_connection_without_keys_uses_the_machines_at_its_own_endpoint(monkeypatch, proxy, proxied, machine):
    store = connected(monkeypatch, proxied.uri, host=proxy.endpoint)
    published(store, "first", A)
    assert (identities(proxy), machine.seen) == ({("machine", "machine-token")}, [])
    refuse(proxy)
    with pytest.raises(JobError) as failure:
        store.open()
    assert "machine-token" not in str(failure.value)


@pytest.mark.parametrize(("scheme", "signed"), [("az", "SharedKey who:"), ("oss", "OSS who:")])
def test_the_forms_fields_serve_other_stores(monkeypatch, proxy, scheme, signed):
    store = connected(monkeypatch, f"{scheme}://lake/t", host=proxy.endpoint, login="who", password=KEY)
    refuse(proxy)
    with pytest.raises(JobError, match="Access was refused to connection 'conn_"):
        store.open()
    assert {request.headers["authorization"][: len(signed)] for request in proxy.seen} == {signed}


def test_azure_sign_in_error_is_not_a_missing_table(monkeypatch, proxy):
    answer = json.dumps(
        {"error_description": "AADSTS700016: Application 'x' was not found in the directory"}
    ).encode()
    monkeypatch.setattr(proxy, "answer", lambda request: (400, {"Content-Length": len(answer)}, answer))
    extra = {
        "client_id": "x",
        "tenant_id": "y",
        "client_secret": "dummy-secret",
        "authority_host": proxy.endpoint,
    }
    store = connected(monkeypatch, "az://lake/t", host=proxy.endpoint, login="who", extra=extra)
    with pytest.raises(JobError, match="(?s)Access was refused.*was not found in the directory"):
        store.head()


@pytest.mark.parametrize(
    "name",
    ["conflict_events.lance", "concurrent", "was not found", "Server returned non-2xx status code: 404"],
)
def test_refused_commit_fails_at_once_whatever_the_table_is_called(proxy, proxied, name):
    store = proxied.beside(f"{proxied.uri.rpartition('/')[0]}/{name}")
    published(store, "old", A)
    refuse(proxy, only=lambda r: r.method == "PUT" and r.path.endswith(".manifest") and "probe" not in r.path)
    with pytest.raises(JobError, match="(?s)Access was refused.*403"):
        published(store, "new", A)
    assert sum(request.refuse is not None for request in proxy.seen) == 1
    assert writers(store) == {("a", "old"): ROWS}


def test_outage_is_no_refusal_whatever_the_table_is_called(proxy, proxied):
    store = proxied.beside(f"{proxied.uri} Server returned non-2xx status code: 403")
    refuse(proxy, 503)
    with pytest.raises(StoreError):
        store.open(1)


def test_refused_keys_fail_the_task_at_once_and_name_the_connection(monkeypatch, proxy, proxied):
    conn_id = connect(monkeypatch, **lake_connection(proxy.endpoint, client_max_retries="0"))
    refuse(proxy)
    with pytest.raises(AirflowFailException, match=f"connection '{conn_id}'"):
        pin(proxied.uri, lance_conn_id=conn_id)


@pytest.mark.parametrize("mistake", ["bucket", "scheme", "option"])
def test_wrong_uri_or_option_is_not_retried(proxied, mistake):
    uri = {"bucket": "s3://no-such-bucket/t", "scheme": "xyz://bucket/t"}.get(mistake, proxied.uri)
    with pytest.raises(JobError, match="Check the URI"):
        Store.at(uri, {**proxied.options, "timeout": "soon" if mistake == "option" else "9s"}).open()


def azure(account):
    return {"azure_storage_account_name": account}


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (("s3://lake/t", {}), ("s3+ddb://lake/t?ddbTableName=commits", {}), True),
        (("s3://lake/t", {}), ("s3://lake/t", {"endpoint": "https://s3.eu-west-1.amazonaws.com/"}), True),
        (
            ("s3://lake/t", {"aws_endpoint": "https://lake.tos"}),
            ("s3://lake/t", {"endpoint": "https://TOS"}),
            True,
        ),
        (("s3://lake/t", {}), ("s3://lake/t", {"aws_endpoint": "http://minio:9000"}), False),
        (("s3://lake/t", {}), ("gs://lake/t", {}), False),
        (("az://lake/t", azure("one")), ("az://lake/t", azure("other")), False),
        (("az://lake/t", azure("one")), ("abfss://lake@one.dfs.core.windows.net/t", {}), True),
    ],
    ids=str,
)
def test_which_spellings_name_one_table(one, other, is_same):
    assert Store.at(*one).is_same_as(Store.at(*other)) == is_same


def test_folder_that_may_not_be_written_is_no_passing_fault(tmp_path):
    error = Store.at(str(tmp_path)).error(
        "write to", OSError("LanceError(IO): Permission denied (os error 13)")
    )
    assert (isinstance(error, LateFetchError), error.retryable) == (True, False)
