"""The ways in which a run can write. `spec/modes.py` has their types, and each type has a module here."""
