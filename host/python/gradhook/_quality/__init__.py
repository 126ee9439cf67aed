"""What a hook costs in loss on a small transformer: `gradhook quality`, and the benchmarks."""
