"""A task's features to its tally, in a worker or on the rank's device."""
