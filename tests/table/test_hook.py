import json

import pytest

from airflow_lance.hooks import LanceHook
from airflow_lance.provider_info import get_provider_info
from tests.support import s3
from tests.support.engine import crawl
from tests.support.tasks import connect, lake_connection

FORM = get_provider_info()["connection-types"][0]["conn-fields"]


@pytest.mark.parametrize(
    ("fields", "uri", "expected"),
    [
        (
            {"login": "id", "password": " key\n", "extra": {"region": "eu-west-1", "session_token": "token"}},
            "s3://lake/t",
            {
                "aws_access_key_id": "id",
                "aws_secret_access_key": "key",
                "aws_region": "eu-west-1",
                "aws_session_token": "token",
            },
        ),
        (
            {
                "host": "http://minio/",
                "port": 9000,
                "extra": {"addressing_style": "path", "region": "", "session_token": None},
            },
            "s3://lake/t",
            {"aws_endpoint": "http://minio:9000", "allow_http": "true", "aws_region": "us-east-1"},
        ),
        (
            {"host": "tos.example", "extra": {"addressing_style": "Virtual", "region": "cn-beijing"}},
            "s3://lake/t",
            {
                "aws_endpoint": "https://lake.tos.example",
                "aws_virtual_hosted_style_request": "true",
                "aws_region": "cn-beijing",
            },
        ),
        (
            {
                "extra": {
                    "google_service_account_key": {"a": 1},
                    "storage_options": {"timeout": "9s", "use_opendal": True},
                }
            },
            "gs://lake/t",
            {"google_service_account_key": '{"a": 1}', "timeout": "9s", "use_opendal": "true"},
        ),
        (
            {"extra": {"endpoint": "oss.example", "test_uri": "oss://lake"}},
            "oss://lake/t",
            {"endpoint": "oss.example"},
        ),
        (
            {
                "login": "account",
                "host": "http://azurite/account",
                "port": 10000,
                "extra": {"sas_token": "sv=1&sig=x"},
            },
            "az://lake/t",
            {
                "azure_storage_account_name": "account",
                "azure_storage_endpoint": "http://azurite:10000/account",
                "azure_storage_sas_key": "sv=1&sig=x",
                "allow_http": "true",
            },
        ),
        (
            {"password": '{"private_key": "x"}'},
            "gs://lake/t",
            {"google_service_account_key": '{"private_key": "x"}'},
        ),
    ],
    ids=["AWS", "MinIO", "TOS", "GCS", "OSS", "Azure", "GCS in the form"],
)
def test_storage_options(monkeypatch, fields, uri, expected):
    assert LanceHook(connect(monkeypatch, conn_type="lance", **fields)).get_storage_options(uri) == expected


def test_local_path_needs_no_connection(tmp_path):
    crawl(tmp_path / "my table")
    for spelling in (f"{tmp_path}/my table/", f"file://{tmp_path}/my%20table", f" {tmp_path}//my table"):
        assert LanceHook().get_dataset(spelling).count_rows() == 20


def test_connection_test(monkeypatch, proxy):
    bucket = s3.new_bucket(proxy.upstream)

    def tested(**extra):
        return LanceHook(connect(monkeypatch, **lake_connection(proxy.endpoint, **extra))).test_connection()

    assert tested(test_uri=bucket) == (True, f"Listed {bucket}.")
    assert tested(test_uri=bucket.removeprefix("s3://"))[0] is False
    assert "such as s3://" in tested(test_uri="lake")[1]
    assert tested(test_uri=f"{bucket}/t") == (
        False,
        f"There is nothing at {bucket}/t. Give a bucket, or a table that exists.",
    )
    crawl(f"{bucket}/t", storage_options=s3.storage_options(proxy.upstream))
    assert tested(test_uri=f"{bucket}/t")[0]
    assert "Set Test URI" in tested()[1]
    assert "NoSuchBucket" in tested(test_uri="s3://no-such-bucket")[1]
    proxy.rule = lambda request: setattr(request, "refuse", 403)
    works, message = tested(test_uri=bucket)
    assert (works, "403" in message, s3.SESSION_TOKEN in message) == (False, True, False)


def test_airflow_discovers_the_provider_and_its_form():
    from airflow.providers_manager import ProvidersManager
    from airflow.sdk import Connection

    manager = ProvidersManager()
    assert "airflow-provider-lance" in manager.providers
    assert Connection(conn_id="lake", conn_type="lance").get_hook().lance_conn_id == "lake"
    assert "extra__lance__session_token" in manager.connection_form_widgets
    assert manager.field_behaviours["lance"]["relabeling"]["login"] == "Access key ID"


@pytest.mark.parametrize(
    "name",
    [
        *(name for name, field in FORM.items() if field["schema"].get("format") == "password"),
        *("azure_storage_account_key", "azure_storage_sas_key", "aws_sse_customer_key_base64"),
    ],
)
def test_api_server_masks_each_stores_secret(name):
    from airflow import plugins_manager
    from airflow.api_fastapi.core_api.datamodels.connections import ConnectionResponse

    plugins_manager.get_fastapi_plugins()
    assert json.loads(ConnectionResponse.redact_extra(json.dumps({name: "a dummy key"}))) == {name: "***"}
