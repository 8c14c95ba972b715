"""The output folder: which files a result writes, and which may be replaced."""
