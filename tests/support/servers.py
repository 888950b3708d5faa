"""Finds the servers that scripts/test-services has unpacked, and waits for them."""

import os
import socket
import sys
from pathlib import Path

from tests.support.services import wait_for


def server_folder(name):
    folder = Path(sys.prefix, "services", name)
    assert folder.is_dir(), f"There is no {folder}. Run these tests with scripts/test-services."
    return folder


def with_libraries(root):
    """The environment in which the programs under `root` find the libraries that were unpacked with them."""
    patterns = ("lib/*-linux-*", "usr/lib", "usr/lib/*-linux-*", "usr/lib/*-linux-*/ceph")
    folders = [str(folder) for pattern in patterns for folder in root.glob(pattern)]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def wait_for_port(port, process, log):
    """Waits until a server listens. If it ends first, fails with the end of its log."""

    def listens():
        assert process.poll() is None, log.read_text()[-3000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens, f"the server that writes {log}", 120)
