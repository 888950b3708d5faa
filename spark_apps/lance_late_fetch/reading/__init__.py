"""Reading a source: scans of light columns, and fetches of heavy ones by row address."""
