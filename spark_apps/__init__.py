"""The file that is handed to spark-submit."""
