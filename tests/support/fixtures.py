"""Tables that earlier releases, of this package and of pylance, have written."""

import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "table" / "fixtures"


def unpacked(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder
