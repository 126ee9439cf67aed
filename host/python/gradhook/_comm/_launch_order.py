"""Whether NCCL itself orders the collectives of different communicators, as they were launched."""

import ctypes
import os
from pathlib import Path

SETTING = "NCCL_LAUNCH_ORDER_IMPLICIT"
# 2.26, the first that has the setting.
_OLDEST = 2_26_00


def is_implicit() -> bool:
    """False wherever that is in doubt."""
    try:
        # NCCL reads the setting once, so one that the script made may have come too late.
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        if f"{SETTING}=1".encode() not in at_start or os.environ.get(SETTING) != "1":
            return False
        ours, pytorchs = (
            ctypes.CDLL(name, os.RTLD_NOLOAD).ncclGetVersion
            for name in ["libnccl.so.2", "libtorch_cuda.so"]
        )
    except (OSError, AttributeError):
        return False
    # A PyTorch with NCCL linked in has another copy than gradhook's, which knows nothing of it.
    addresses = {ctypes.cast(function, ctypes.c_void_p).value for function in [ours, pytorchs]}
    version = ctypes.c_int()
    return len(addresses) == 1 and ours(ctypes.byref(version)) == 0 and version.value >= _OLDEST
