"""Which partitions a table has, who published each, and whether its input has changed since."""
