"""Measures gradhook beside its peers. Run `python -m benchmarks --help` in the repository."""

import logging
import os
from pathlib import Path

# Gloo runs the peers' callbacks on its own threads, which only this setting reaches. It must
# come before torch is imported.
os.environ["OMP_NUM_THREADS"] = "1"

REPOSITORY = Path(__file__).resolve().parent.parent

Shapes = dict[str, tuple[int, ...]]

# Advice about the optimizer's momentum would land in the middle of tables.
logging.getLogger("gradhook").setLevel(logging.ERROR)
