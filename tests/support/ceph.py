"""Ceph's S3 gateway on loopback, with one monitor and one storage daemon that keeps its objects in memory."""

import contextlib
import subprocess
import uuid

import boto3

from lance_late_fetch.table.store import Store
from tests.support import s3
from tests.support.servers import server_folder, wait_for_port, with_libraries
from tests.support.services import free_port, running

KEY_ID = "dummy-key-id"

CONFIG = """
[global]
fsid = {fsid}
mon host = {monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
run dir = {folder}
crash dir = {folder}
admin socket =
log file =
mon cluster log file = {folder}/cluster.log
plugin dir = {libraries}/ceph
erasure code dir = {libraries}/ceph/erasure-code
osd class dir = {libraries}/rados-classes

# Between Ceph's own daemons. The gateway still checks each request's signature.
auth cluster required = none
auth service required = none
auth client required = none
# Without keys there is no secure mode, and the gateway would wait for one forever.
ms mon client mode = crc

mon data = {folder}/monitor
mon data avail crit = 0
# Each of the gateway's pools takes a few of the monitor's rounds to make.
paxos propose interval = 0.05
osd data = {folder}/osd
osd objectstore = memstore
osd crush chooseleaf type = 0
osd pool default size = 1
osd pool default pg num = 1
osd pool default pgp num = 1

rgw data = {folder}
# Without tcp_nodelay, each answer with a body waits 40 ms.
rgw frontends = beast endpoint=127.0.0.1:{port} tcp_nodelay=1
rgw thread pool size = 32
"""


@contextlib.contextmanager
def started(folder):
    """Yields the Store of an empty bucket."""
    root, port, config = server_folder("ceph"), free_port(), folder / "ceph.conf"
    (classes,) = root.glob("usr/lib/**/rados-classes")
    fsid, monitor = str(uuid.uuid4()), f"[v2:127.0.0.1:{free_port()}]"
    config.write_text(
        CONFIG.format(fsid=fsid, monitor=monitor, port=port, folder=folder, libraries=classes.parent)
    )
    env = with_libraries(root) | {"CEPH_CONF": str(config)}

    def run(program, *arguments):
        done = subprocess.run(
            [root / "usr/bin" / program, *arguments], env=env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr

    def daemon(program, *arguments):
        return running([root / "usr/bin" / program, "-d", *arguments], folder / f"{program}.log", env)

    with contextlib.ExitStack() as stack:
        run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", monitor, folder / "monmap")
        run("ceph-mon", "--mkfs", "--id", "a", "--monmap", folder / "monmap")
        stack.enter_context(daemon("ceph-mon", "--id", "a"))
        (folder / "osd").mkdir()
        run("ceph-osd", "--mkfs", "--id", "0", "--no-mon-config")
        stack.enter_context(daemon("ceph-osd", "--id", "0"))
        keys = ("--access-key", KEY_ID, "--secret-key", s3.SECRET_KEY)
        run("radosgw-admin", "user", "create", "--uid", "tests", "--display-name", "tests", *keys)
        wait_for_port(port, stack.enter_context(daemon("radosgw")), folder / "radosgw.log")

        endpoint = f"http://127.0.0.1:{port}"
        keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": s3.SECRET_KEY}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="lake")
        yield Store.at(
            "s3://lake", keys | {"aws_endpoint": endpoint, "aws_region": "us-east-1", "allow_http": "true"}
        )
