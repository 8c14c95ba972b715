"""Statistics that can be made from features, merged in any grouping, and saved."""
