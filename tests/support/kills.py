"""Lets a test kill a task that runs under the scheduler."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil


def die_on_order(name):
    """Kills this task, with all that it started, once the test leaves a file of that name."""

    def await_order():
        order = Path(os.environ["AIRFLOW_HOME"], f"kill-{name}")
        while not order.exists():
            time.sleep(0.02)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=await_order, daemon=True).start()
