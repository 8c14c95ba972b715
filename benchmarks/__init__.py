"""Measurements behind docs/performance.md and docs/clusters.md. Run `python -m benchmarks --help`."""
