"""A bundle is a job as files under a URI, which any submitter can run. It holds no secret."""

import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_lance.launchers.submission import write_application
from lance_late_fetch.archive import write_archive
from lance_late_fetch.driver_protocol import REQUEST_FILE
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.backfill import job_from_json
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.secrets import CATALOG, Credentials, secrets_in, without_keys

if TYPE_CHECKING:
    from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

_JOB_FILE = "job.json"
#: The settings that a running driver can still take. Those of a catalog may hold its keys.
_CARRIED = re.compile(
    r"spark\.(airflowLance|sql(?!\.catalog\.))\.(?!.*(secret|password|token|credential|key$)).*", re.I
)
_OF_THE_CATALOG_ITSELF = re.compile(rf"{CATALOG}\.(?!storage\.|header\.Authorization)")


@dataclass(frozen=True)
class Bundle:
    """What a submitter needs. The URIs start as the staging URI was spelled, since `s3a` is not `s3` to Spark."""

    uri: str
    application: str
    py_files: list[str]
    arguments: list[str]


def carried_settings(conf: Mapping[str, object]) -> dict[str, str]:
    """Returns the Spark settings that go into a bundle. The others are the submitter's to give."""
    if left := [
        key for key in conf if not _CARRIED.fullmatch(key) or secrets_in({"endpoint": str(conf[key])})
    ]:
        log.warning("A bundle cannot carry %s. Give that to its submitter.", ", ".join(left))
    return {key: str(value) for key, value in conf.items() if key not in left}


def write_bundle(
    staging: "Store",
    spelled: str,
    job: Job,
    credentials: Credentials,
    conf: Mapping[str, str],
    py_files: Sequence[str],
    *,
    has_work: bool = True,
) -> Bundle:
    """Writes a prepared job to a folder of its run, and deletes those of the same task from before a clear."""
    py_files = [file.strip() for given in py_files for file in given.split(",") if file.strip()]
    attempt, own_files = job.attempt, [Path(file) for file in py_files if "://" not in file]
    for file in own_files:
        if not file.is_file():
            raise JobError(f"py_files names {file}, which is no file on this machine.")
    # On the command line, one run key may serve several targets.
    task = digest([attempt.task_key, job.target.table.uri])
    folder = f"{task}/{attempt.run_key}"
    request = {
        "jobs": [job.to_json()] * has_work,
        "staged": {"options": _public(credentials), "conf": dict(conf)},
    }
    with tempfile.TemporaryDirectory() as local, staging.access("write a bundle to"):
        archive = write_archive(Path(local), {REQUEST_FILE: json.dumps(request).encode()})
        # A Spark context refuses a second file of one name.
        archive = archive.rename(archive.with_stem(f"{archive.stem}-{digest(folder)}"))
        application = write_application(Path(local))
        for file in (application, archive, *own_files):
            staging.files.upload_file(file, f"{folder}/{file.name}")
    staging.write_json(f"{folder}/{_JOB_FILE}", {"job": record_of(job), "has_work": has_work})
    for earlier in {path.split("/")[1] for path in staging.list(task)} - {attempt.run_key}:
        delete_bundle(staging.child(f"{task}/{earlier}"))
    scheme = spelled.strip().partition("://")[0].lower()
    uri = f"{staging.uri if staging.is_local else scheme + '://' + staging.uri.partition('://')[2]}/{folder}"
    shipped = [f"{uri}/{file.name}" for file in (archive, *own_files)] + [f for f in py_files if "://" in f]
    return Bundle(uri, f"{uri}/{application.name}", shipped, shipped)


def _public(credentials: Credentials) -> dict[str, Any]:
    tables = [*credentials.sources.values(), credentials.target]
    left = {name for options in tables for name in options.keys() - without_keys(options).keys()}
    if unusual := sorted(name for name in left if _OF_THE_CATALOG_ITSELF.match(name)):
        log.warning(
            "A bundle leaves out %s, which may be secret. If the cluster needs that, set "
            "AIRFLOW_LANCE_CATALOG_OPTIONS there.",
            ", ".join(unusual),
        )
    sources = {name: without_keys(options) for name, options in credentials.sources.items()}
    return {"sources": sources, "target": without_keys(credentials.target)}


def record_of(job: Job) -> dict[str, Any]:
    """Returns what the last step needs of a job, as JSON. That leaves out a delete's condition."""
    query = replace(job.query, added_rows={})
    if query.where is not None:
        query = replace(query, where="false", parameters={})
    return replace(job, query=query).to_json()


def job_in(bundle: "Store") -> tuple[Job, bool]:
    """Returns a bundle's record of its job, and whether that has anything to do."""
    if (data := bundle.read_json(_JOB_FILE)) is None:
        raise JobError(
            f"There is no bundle at {bundle.uri}. Give the `uri` that `bundle` has printed, and only once."
        )
    return job_from_json(data["job"]), data["has_work"]


def delete_bundle(bundle: "Store") -> None:
    bundle.each(bundle.delete, bundle.list())
    with contextlib.suppress(OSError):
        for folder in (Path(bundle.uri), Path(bundle.uri).parent) if bundle.is_local else ():
            folder.rmdir()
