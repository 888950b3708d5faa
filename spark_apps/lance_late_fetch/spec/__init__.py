"""Plain values that describe a job. They need only the standard library, and travel as JSON."""
