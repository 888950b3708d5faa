"""Finds the cause in an exception from Spark."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyspark
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException, PythonException

from lance_late_fetch import errors
from lance_late_fetch.errors import JobError, LateFetchError, TransientError
from lance_late_fetch.supported import REQUIREMENTS

_OWN_ERROR = re.compile(r"^lance_late_fetch\.errors\.(\w+): (.*?)(?=\n\n\tat |\n\tat |\Z)", re.M | re.S)
_MISSING_MODULE = re.compile(r"No module named '(lance|pyarrow|numpy)'")
_SQL_STATE = re.compile(r"SQLSTATE: (\w\w)")
#: The classes of SQLSTATE that blame the query or the data: syntax, values, keys, cardinality, raise_error.
_FAULT_OF_THE_JOB = {"0A", "21", "22", "23", "42", "P0"}
_LONGEST_MESSAGE = 1500
_TOO_DEEP = (
    "The query is nested too deeply to plan. Split it into steps, use IN in place of a long chain of OR, or raise "
    "the JVM's stack with spark.driver.extraJavaOptions=-Xss16m."
)


@contextmanager
def diagnosed() -> Iterator[None]:
    """Turns an exception from Spark into one of the engine's, with a short message."""
    try:
        yield
    except RecursionError:
        raise JobError(_TOO_DEEP) from None
    except (PySparkException, Py4JJavaError) as error:
        raise _diagnose(error) from error
    except Py4JError as error:
        if "does not exist" not in str(error):
            raise
        raise JobError(
            f"The engine cannot read the plans of Spark {pyspark.__version__}. It is tested on 3.5, 4.0 and 4.3. "
            f"{' '.join(str(error).splitlines()[:2])}"
        ) from error


def _diagnose(error: PySparkException | Py4JJavaError) -> LateFetchError:
    text = str(error)
    if own := _OWN_ERROR.search(text):
        return (TransientError if getattr(errors, own[1]).retryable else JobError)(own[2].strip())
    if "java.lang.StackOverflowError" in text:
        return JobError(_TOO_DEEP)
    if missing := _MISSING_MODULE.search(text):
        return JobError(
            f"The Python of Spark's workers has no module {missing[1]!r}. Run `pip install {REQUIREMENTS}` on "
            "every worker, or point spark.pyspark.python at an interpreter that has them."
        )
    if isinstance(error, AnalysisException):
        return JobError(f"Spark cannot run the query. {_without_plan(text.partition('JVM stacktrace')[0])}")
    if isinstance(error, Py4JJavaError):
        text = str(error.java_exception.getMessage())
    lines = [line for line in text.partition("JVM stacktrace")[0].strip().splitlines() if line.strip()]
    if isinstance(error, PythonException):
        return TransientError(f"A Python worker failed: {lines[-1]}")
    message = "\n".join(line for line in lines if not line.startswith("\t"))[:_LONGEST_MESSAGE]
    state = _SQL_STATE.search(text)
    is_final = (
        (state and state[1] in _FAULT_OF_THE_JOB)
        or "[CANNOT_READ_FILE_FOOTER]" in text
        or "is not a Parquet file" in text
        or "RuntimeException: Spark cannot read column" in text  # Spark 3.5 gives raise_error no SQLSTATE
    )
    kind = JobError if is_final else TransientError
    return kind(f"The Spark job failed: {message}")


def _without_plan(message: str) -> str:
    return message.strip().partition(";\n")[0][:_LONGEST_MESSAGE]
