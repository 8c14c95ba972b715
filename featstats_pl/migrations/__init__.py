"""Reading what earlier releases stored. Each module is imported only on meeting such data."""
