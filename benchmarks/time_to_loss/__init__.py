"""Time to a loss on limited links. Run `python -m benchmarks.time_to_loss --help`."""
