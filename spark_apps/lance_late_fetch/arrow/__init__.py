"""Which Arrow types fit into which, and casts that change no value."""
