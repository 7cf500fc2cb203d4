"""Run each module with ``python -m benchmarks.NAME``; docs/benchmarks.md has the figures."""
