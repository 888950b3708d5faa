"""The app for spark-submit. The engine and the job arrive beside it, in one archive on --py-files."""

import sys

from lance_late_fetch import events

if __name__ == "__main__":
    try:
        from lance_late_fetch.spark.app import main
    except ModuleNotFoundError as error:
        message = (
            f"The Python of Spark's driver ({sys.executable}) has no module {error.name!r}. "
            "Install pylance and pyarrow there, or set spark.pyspark.driver.python."
        )
        events.emit("failure", {"message": message, "retryable": False})
        sys.exit(1)
    sys.exit(main())
