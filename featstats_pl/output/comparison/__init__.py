"""Two sets of statistics side by side, for `compare` and `report --against`."""
