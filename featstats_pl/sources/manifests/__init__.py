"""Folders and each toolkit's manifests, as entries."""
