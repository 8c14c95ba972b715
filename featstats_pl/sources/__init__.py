"""Manifests, folders and archives to shards of utterances. Listing decodes nothing."""
