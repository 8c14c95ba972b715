"""Files that hold their utterances, and are not listed beforehand: tar, zip, Parquet and Arrow."""
