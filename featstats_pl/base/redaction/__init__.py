"""Keeping secrets out of every output."""
