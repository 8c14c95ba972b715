"""The data module: one way of reading, for training and for the pass."""
