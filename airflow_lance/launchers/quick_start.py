"""Chooses the JVM's options for a driver on this machine. Those of the user and of the site win."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_lance.launchers.class_archive import ClassArchive, fits_in_an_option
from airflow_lance.launchers.settings import Site

#: Set this to false for the JVM's own defaults.
SETTING = "spark.airflowLance.quickStart"

#: Up to so many rows and stored bytes in the sources, a job ends before the optimising compiler has paid off.
_SMALL = 1_000_000, 256 << 20
#: Up to so many, the optimising compiler is kept for code that is very hot, which leaves its core to the job.
_MEDIUM = 20_000_000, 64 << 30
_QUICK_COMPILER_ONLY = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"
_OPTIMISE_LATE = (
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=12000 "
    "-XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=800000"
)
#: With less room for classes, loading those of Spark sets off a full collection.
_COLLECTOR = "-XX:+UseParallelGC -XX:MetaspaceSize=256m"
_CLASS_PATH = "spark.driver.extraClassPath"
_OPTION_SETTINGS = ("spark.driver.extraJavaOptions", "spark.driver.defaultJavaOptions")
_OPTION_VARIABLES = ("SPARK_SUBMIT_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS")
_CHOOSES_A_COLLECTOR = re.compile(r"-XX:\+Use\w+GC\b|-XX:(VMOptionsFile|Flags)|[\s=\"']@|^@")
_CHOOSES_A_COMPILER = re.compile(r"Tier|-Xint|-Xcomp|CodeCache")
_CHOOSES_AN_ARCHIVE = re.compile(r"-Xshare|Shared|ArchiveClasses|DumpLoadedClassList|AOT|CompressedOops")
#: These may rewrite classes as they load. With our archive, the flight recorder crashes Java 17 by that.
_INSTRUMENTS_CLASSES = re.compile(r"FlightRecord|-javaagent|-agentlib|-agentpath")


class QuickStart:
    def __init__(
        self,
        spark_submit: str,
        settings: Mapping[str, str],
        environment: Mapping[str, str],
        size: tuple[int, int] | None,
        folder: Path,
    ) -> None:
        """`settings` are all those that Spark will get, and `size` is the job's rows and stored bytes."""
        #: What to add to Spark's settings and to its environment.
        self.conf: dict[str, str] = {}
        self.environment: dict[str, str] = {}
        self._archive: ClassArchive | None = None
        self._class_list = folder / "classes.txt"
        site = Site.of(spark_submit, environment)
        if site is None:  # an option of ours could clash with one that we cannot see
            return
        settings = site.defaults | dict(settings)
        if settings.get(SETTING, "").strip().lower() == "false":
            return
        own = _own_options(site, settings, environment)
        options = _options_for_size(size, own)
        if _is_within(size, _SMALL) and not any(key.startswith("spark.ui.") for key in settings):
            self.conf["spark.ui.enabled"] = "false"
        rules_out_our_archive = _CHOOSES_AN_ARCHIVE.search(own) or _INSTRUMENTS_CLASSES.search(own)
        if not rules_out_our_archive and _CLASS_PATH not in settings:
            self._archive = ClassArchive.of(spark_submit, environment)
            options += self._use_archive(site)
        self.environment["SPARK_SUBMIT_OPTS"] = " ".join([*options, environment.get("SPARK_SUBMIT_OPTS", "")])

    def after_success(self, jvm: Mapping[str, Any] | None) -> None:
        """Has an archive made if the driver had none. `jvm` is what it has said of itself. This never raises."""
        if not self._archive or not jvm:
            return
        with contextlib.suppress(OSError):
            if self._archive.is_due() and self._class_list.exists():
                self._archive.make_in_background(self._class_list, jvm)
            elif _CLASS_PATH in self.conf and not jvm["is_sharing"]:
                self._archive.file.unlink()

    def _use_archive(self, site: Site) -> list[str]:
        """Sets the class path for the archive, and returns the options that use it, or that prepare a new one."""
        if self._archive is None:
            return []
        jars = self._archive.jars(site.folder)
        if jars:
            self.conf[_CLASS_PATH] = jars
            return [f"-XX:SharedArchiveFile={self._archive.file}", "-XX:+VerifySharedSpaces", "-Xlog:cds=off"]
        if self._archive.is_due() and fits_in_an_option(self._class_list):
            return [f"-XX:DumpLoadedClassList={self._class_list}"]
        return []


def _own_options(site: Site, settings: Mapping[str, str], environment: Mapping[str, str]) -> str:
    """Returns all the text by which the user or the site gives the JVM options."""
    in_settings = [settings.get(name, "") for name in _OPTION_SETTINGS]
    in_variables = [environment.get(name, "") for name in _OPTION_VARIABLES]
    return " ".join([*in_settings, *in_variables, site.scripts])


def _options_for_size(size: tuple[int, int] | None, own: str) -> list[str]:
    if not _is_within(size, _MEDIUM):
        return []
    options = []
    if not _CHOOSES_A_COLLECTOR.search(own):
        options.append(_COLLECTOR)
    if _CHOOSES_A_COMPILER.search(own):
        return options
    if _is_within(size, _SMALL):
        return [*options, _QUICK_COMPILER_ONLY]
    return [*options, _OPTIMISE_LATE]


def _is_within(size: tuple[int, int] | None, limit: tuple[int, int]) -> bool:
    return size is not None and size[0] <= limit[0] and size[1] <= limit[1]
