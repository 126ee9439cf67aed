"""Measures gradhook beside its peers. Run `python -m benchmarks --help` in the repository."""

import os
from pathlib import Path

# Gloo runs the peers' callbacks on its own threads, which only this setting reaches. It must
# come before torch is imported.
os.environ["OMP_NUM_THREADS"] = "1"

REPOSITORY = Path(__file__).resolve().parent.parent

Shapes = dict[str, tuple[int, ...]]
