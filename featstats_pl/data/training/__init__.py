"""Training's batches: what an epoch draws, how it is batched and augmented, and how it resumes."""
