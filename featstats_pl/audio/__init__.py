"""Bytes to samples, in blocks. Every decoder reads its file to the end or says why it cannot."""
