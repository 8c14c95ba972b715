"""Storing the features while they are counted."""
