"""The embedded library that all converted models share. It runs on PyTorch's own threads.

PyTorch's OpenMP threads spin for milliseconds after each operation, and would take the cores from any others.
"""

import ctypes
import os

import torch

from tilemul._sdk.embedded import embedded

client = embedded()
library = client._library

_runtime = ctypes.CDLL(torch._C.__file__)  # a look-up here also searches the OpenMP that PyTorch loaded
_PARALLEL = ctypes.cast(getattr(_runtime, "GOMP_parallel", 0), ctypes.c_void_p).value or 0
_OMP_PAUSE_SOFT = 1


def share_threads() -> None:
    """Makes the library follow `torch.set_num_threads`."""
    library.engine.pool.borrow(_PARALLEL, torch.get_num_threads())


def _end_openmp_threads() -> None:
    """Ends OpenMP's threads before a fork, or the child would wait for them for ever."""
    _runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(_runtime, "omp_pause_resource_all"):
    os.register_at_fork(before=_end_openmp_threads)
