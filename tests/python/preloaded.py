"""What the server of `ranks` does once, so that no rank has to. It never uses PyTorch."""

import atexit
import gc
import importlib
import logging
from pathlib import Path

import gradhook

MODULES = """
    torch torch._dynamo torch.distributed.checkpoint pytest gradhook._register
    accelerate lightning transformers.trainer
"""

for module in MODULES.split():
    importlib.import_module(module)

# The host keeps the code that it has compiled. Some hooks warn of their first steps.
logging.disable()
for hook in (Path(__file__).parents[2] / "host/builtins").glob("*.wasm"):
    gradhook.simulate(hook.stem, {"w": [1.0]})
logging.disable(logging.NOTSET)

# Collections, and gradhook's searches for optimizers and wrappers, then skip all of this.
gc.collect()
gc.freeze()
# Or Triton reports a leak at the end.
atexit.register(gc.unfreeze)
