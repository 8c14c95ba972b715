"""k-means: a start from a sample, and then passes over all frames."""
