"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback and in memory."""

import base64
import contextlib
import os

from azure.storage.blob import BlobServiceClient

from lance_late_fetch.table.store import Store
from tests.support.servers import server_folder, wait_for_port
from tests.support.services import free_port, running

ACCOUNT = "dummyaccount"
KEY = base64.b64encode(b"a dummy key for a dummy account").decode()


@contextlib.contextmanager
def started(folder):
    """Yields the Store of an empty container."""
    port, log = free_port(), folder / "azurite.log"
    command = [
        server_folder("azurite") / "node_modules/.bin/azurite-blob",
        *("--blobHost", "127.0.0.1", "--blobPort", str(port)),
        *("--inMemoryPersistence", "--silent", "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    with running(command, log, os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}) as process:
        wait_for_port(port, process, log)
        endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
        with BlobServiceClient(endpoint, {"account_name": ACCOUNT, "account_key": KEY}) as client:
            client.create_container("lake")
        options = {
            "azure_storage_account_name": ACCOUNT,
            "azure_storage_account_key": KEY,
            "azure_storage_endpoint": endpoint,
            "allow_http": "true",
        }
        yield Store.at("az://lake", options)
