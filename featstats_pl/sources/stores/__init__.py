"""Reading what an entry points to: audio or an array."""
