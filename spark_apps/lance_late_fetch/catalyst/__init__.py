"""Plan rewriting. The only package that touches Spark's JVM objects."""
