"""Reading, writing and committing. Lance and Arrow only: nothing here needs a JVM."""
