"""The app for spark-submit. The engine and the job arrive beside it, in one archive on --py-files."""

import sys

from lance_late_fetch.spark.app import main

if __name__ == "__main__":
    sys.exit(main())
