"""Entries to shards."""
