"""What can be checked of docker-compose.yaml without Docker."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import lance
import yaml

from tests.support import s3
from tests.support.manual import ROOT
from tests.support.services import airflow_environment, free_port, get_json, running, wait_for

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yaml").read_text())
LAKE = COMPOSE["x-airflow"]["environment"]["AIRFLOW_CONN_LAKE"]


def test_compose_stack_is_pinned_and_on_loopback():
    services = COMPOSE["services"].values()
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text()
    assert all(port.startswith("127.0.0.1:") for service in services for port in service.get("ports", []))
    images = [service["image"] for service in services if "image" in service] + re.findall(
        r"FROM (\S+:\S+)", dockerfile
    )
    assert all(re.search(r":\d+\.\d+", image) for image in images)
    (spark,) = set(re.findall(r"pyspark(?:-client)?==(\d+\.\d+)", dockerfile))
    assert version("pyspark").startswith(spark)


def test_compose_store_keeps_its_tables_in_a_volume_and_takes_the_connections_keys():
    server, lake = COMPOSE["services"]["s3"], json.loads(LAKE)
    flags = dict(flag.split("=") for flag in server["command"] if "=" in flag)
    ((volume, folder),) = (mount.split(":") for mount in server["volumes"])
    assert volume in COMPOSE["volumes"]
    assert (flags["-dir"], flags["-master.telemetry"]) == (folder, "false")
    assert lake["host"] == f"http://s3:{flags['-s3.port']}"
    assert server["environment"] == {
        "AWS_ACCESS_KEY_ID": lake["login"],
        "AWS_SECRET_ACCESS_KEY": lake["password"],
    }


def test_compose_stack_is_seeded_with_three_days_and_a_restart_adds_only_what_is_missing(tmp_path):
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    environment = airflow_environment(
        tmp_path,
        AIRFLOW_CONN_LAKE=LAKE.replace("http://s3:9000", endpoint),
        LANCE_EXAMPLE_BLOCKLIST=str(tmp_path / "b.parquet"),
    )

    def seeded():
        subprocess.run([sys.executable, ROOT / "docker" / "seed.py"], env=environment, check=True)
        table = lance.dataset("s3://lake/crawl.lance", storage_options=s3.storage_options(endpoint))
        return table, sorted(table.to_table(["ds"])["ds"].to_pylist())

    # A process of its own, since all moto servers in one process share their buckets.
    with running(
        [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)],
        tmp_path / "s3.log",
        environment,
    ):
        wait_for(lambda: get_json(f"{endpoint}/moto-api/data.json") is not None, "the S3 server")
        table, days = seeded()
        assert len(set(days)) == 3
        table.delete(f"ds = '{days[-1]}'")
        assert seeded()[1] == days
