import json
import logging
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import certifi
import pytest
from hypothesis import HealthCheck, Phase, settings

from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.manual import examples

# Importing Airflow must never touch the developer's own.
_AIRFLOW_HOME = tempfile.TemporaryDirectory()
for name in [name for name in os.environ if name.startswith(("AIRFLOW", "AWS_", "AZURE_"))]:
    del os.environ[name]
os.environ.update(
    AIRFLOW_HOME=_AIRFLOW_HOME.name,
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    AWS_EC2_METADATA_DISABLED="true",
    LANCE_LOG="error",
    PYSPARK_PYTHON=sys.executable,
    # So that Spark's workers find tests.steps.
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
    SPARK_LOCAL_IP="127.0.0.1",
)

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

#: The stores of --services. A fixture of the same name starts each.
REAL_STORES = ("ceph", "azurite")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Run only the tests that need no JVM, server or browser."
    )
    parser.addoption("--slow", action="store_true", help="Run the tests marked slow, and no others.")
    parser.addoption(
        "--services",
        action="store_true",
        help="Run the tests on the servers that scripts/test-services installs, and no others.",
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--services"):
        return collection_path.name in ("contracts", "spark", "submitters", "system", "unit") or None
    left_out = ("services", "submitters", *(("spark", "system") if config.getoption("--quick") else ()))
    return collection_path.name in left_out or None


def pytest_collection_modifyitems(config, items):
    def store_of(item):
        return item.callspec.params.get("store") if hasattr(item, "callspec") else None

    def is_quick(item):
        is_on_s3 = "s3_endpoint" in item.fixturenames or store_of(item) == "s3"
        return not is_on_s3 and "spark" not in item.fixturenames and not item.get_closest_marker("long")

    def is_chosen(item):
        needs_services = item.path.parent.name == "services" or store_of(item) in REAL_STORES
        if needs_services or config.getoption("--services"):
            return needs_services and config.getoption("--services")
        is_slow = item.get_closest_marker("slow") is not None
        return is_slow == config.getoption("--slow") and (is_quick(item) or not config.getoption("--quick"))

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


@pytest.fixture(scope="session", autouse=True)
def machines_certificates(tmp_path_factory):
    """Leaves the tests one root certificate, and gives the variables that name the machine's own.

    Lance loads all of them each time it opens a remote table, which doubles a test's time, and wants at least one.
    """
    own = {"SSL_CERT_FILE": certifi.where()}
    own |= {name: os.environ.pop(name) for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if name in os.environ}
    first = certifi.contents().partition("-----END CERTIFICATE-----\n")[:2]
    (file := tmp_path_factory.mktemp("certificates") / "one.pem").write_text("".join(first))
    os.environ["SSL_CERT_FILE"] = str(file)
    return own


@pytest.fixture
def share(request):
    """Gives the size of a long test, which is a quarter with --quick."""
    return lambda size: max(1, size // 4) if request.config.getoption("--quick") else size


@pytest.fixture(scope="session")
def spark(tmp_path_factory, spark_defaults):
    from pyspark import SparkConf

    from lance_late_fetch.spark.driver.session import start_session

    conf = SparkConf().setMaster("local[2,2]").set("spark.sql.shuffle.partitions", "2")
    conf.set("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
    session = start_session(conf)
    yield session
    session.stop()
    logging.getLogger("py4j").setLevel(logging.WARNING)  # it would log to pytest's closed stream at exit


@pytest.fixture
def engine(spark, tmp_path):
    from tests.support.engine import Engine

    return Engine(spark.newSession(), tmp_path)


@pytest.fixture(scope="session")
def s3_endpoint():
    server, endpoint = s3.start_moto()
    yield endpoint
    server.shutdown()


@pytest.fixture(scope="session")
def ceph(tmp_path_factory):
    from tests.support.ceph import started

    with started(tmp_path_factory.mktemp("ceph")) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    from tests.support.azurite import started

    with started(tmp_path_factory.mktemp("azurite")) as container:
        yield container


@pytest.fixture(
    params=["local", "s3", *(pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in REAL_STORES)]
)
def store(request, tmp_path):
    """Where a table may be made, on each kind of store."""
    if request.param == "local":
        return Store.at(str(tmp_path / "table.lance"))
    if request.param in REAL_STORES:
        return request.getfixturevalue(request.param).child(f"{uuid.uuid4().hex}/table.lance")
    endpoint = request.getfixturevalue("s3_endpoint")
    return Store.at(f"{s3.new_bucket(endpoint)}/table.lance", s3.storage_options(endpoint))


@pytest.fixture
def proxy(s3_endpoint):
    with s3.Proxy(s3_endpoint) as running:
        yield running


@pytest.fixture
def proxied(proxy):
    """A table's place on S3, behind the proxy."""
    options = s3.storage_options(proxy.endpoint) | {"client_max_retries": "1", "download_retry_count": "0"}
    return Store.at(f"{s3.new_bucket(proxy.upstream)}/table.lance", options)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    from tests.support.services import Cluster

    with Cluster(tmp_path_factory.mktemp("cluster")).started() as running:
        yield running


@pytest.fixture(scope="session", autouse=True)
def spark_defaults(tmp_path_factory):
    """The site's spark-defaults.conf for every spark-submit of the tests."""
    from tests.support.services import QUICK_JVM

    folder = tmp_path_factory.mktemp("spark-conf")
    settings = {
        "spark.driver.extraJavaOptions": f"{QUICK_JVM} -XX:ReservedCodeCacheSize=256m",
        "spark.executor.extraJavaOptions": QUICK_JVM,
        "spark.sql.shuffle.partitions": 2,
        "spark.ui.enabled": "false",
    }
    (folder / "spark-defaults.conf").write_text(
        "".join(f"{key} {value}\n" for key, value in settings.items())
    )
    os.environ["SPARK_CONF_DIR"] = str(folder)
    # One class-data archive serves all of pytest's workers, and the developer's own is left alone.
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    )
    return folder


@pytest.fixture(scope="session")
def _watching_proxy(s3_endpoint):
    with s3.Proxy(s3_endpoint) as running:
        yield running


@pytest.fixture
def watched(_watching_proxy):
    """The proxy through which the scheduler's tasks reach S3."""
    _watching_proxy.seen.clear()
    yield _watching_proxy
    _watching_proxy.rule = None


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, cluster, _watching_proxy, spark_defaults):
    """A running Airflow with the example DAGs, set up as in docker-compose.yaml, and the tests' own DAGs."""
    from tests.support.services import Airflow
    from tests.support.tasks import lake_connection

    home, here = tmp_path_factory.mktemp("airflow"), Path(__file__).parent
    for folder in (here / "dags", here.parent / "dags"):
        shutil.copytree(
            folder,
            home / "dags",
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("backfills.py", "chain.py"),
        )
    (home / "dags" / "readme.py").write_text(examples("README.md", "python")[0])
    lake = json.dumps(lake_connection(_watching_proxy.endpoint))
    service = Airflow(
        home,
        AIRFLOW_CONN_LAKE=lake,
        AIRFLOW_CONN_WATCHED=lake,
        AIRFLOW_CONN_LOCAL_SPARK=json.dumps({"conn_type": "spark", "host": "local[1]"}),
        AIRFLOW_CONN_SPARK_DEFAULT=json.dumps(
            {"conn_type": "spark", "host": "spark://127.0.0.1", "port": cluster.port}
        ),
        LANCE_EXAMPLE_ROOT=s3.new_bucket(_watching_proxy.upstream, "lake"),
        SPARK_CONF_DIR=cluster.client_conf(spark_defaults),
    )
    with service.started(["backfilled", "manual", "impatient", "lance_daily_dedupe", "dedupe_crawl"]):
        yield service


@pytest.fixture
def before_commit(monkeypatch):
    """Runs an action once, after a run has planned its commit (to `table`, if given) and before Lance gets it."""
    import lance

    commit = lance.LanceDataset.commit

    def install(action, table=None):
        def interrupted(uri, *args, **kwargs):
            if table in (None, uri):
                monkeypatch.setattr(lance.LanceDataset, "commit", staticmethod(commit))
                action()
            return commit(uri, *args, **kwargs)

        monkeypatch.setattr(lance.LanceDataset, "commit", staticmethod(interrupted))

    return install
