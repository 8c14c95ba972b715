"""Containers yield rows, and one mapping gives their columns roles."""
