"""Which tasks a pass reads, and in how many rounds."""
