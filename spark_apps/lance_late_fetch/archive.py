"""The engine as one file, for a cluster that does not have it installed."""

import zipfile
from collections.abc import Mapping
from importlib.util import cache_from_source
from pathlib import Path


def write_archive(folder: Path, extra_files: Mapping[str, bytes]) -> Path:
    engine = Path(__file__).parent
    with zipfile.ZipFile(path := folder / f"{engine.name}.zip", "w", strict_timestamps=False) as archive:
        for source in engine.rglob("*.py"):
            name = source.relative_to(engine.parent)
            archive.write(source, name)
            # Python caches nothing from an archive. It checks this copy, and ignores one that does not fit.
            if (compiled := Path(cache_from_source(str(source)))).exists():
                archive.write(compiled, name.with_suffix(".pyc"))
        for file, content in extra_files.items():
            archive.writestr(f"{engine.name}/{file}", content)
    return path
