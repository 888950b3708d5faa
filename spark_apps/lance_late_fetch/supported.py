"""The releases of pylance that the engine runs on."""

import sys

from lance_late_fetch.errors import JobError

PYLANCE_MAJOR = 15
#: What a Spark worker must have installed.
REQUIREMENTS = f'"pylance>={PYLANCE_MAJOR},<{PYLANCE_MAJOR + 1}" pyarrow numpy'


def require_supported_pylance(who: str) -> None:
    """Refuses another release, whose files or metadata the other processes of the job could misread."""
    import lance

    if lance.__version__.partition(".")[0] != str(PYLANCE_MAJOR):
        raise JobError(
            f"The Python of {who} ({sys.executable}) has pylance {lance.__version__}, which is not supported. "
            f"Run `pip install {REQUIREMENTS}` there."
        )
