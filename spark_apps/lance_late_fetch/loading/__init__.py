"""Turns files into a table that lives for one job, so that a query reads them like any other source."""
