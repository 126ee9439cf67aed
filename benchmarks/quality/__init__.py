"""What hooks cost in loss. Run `python -m benchmarks.quality --help` in the repository."""
