"""PyTorch is too large for `make test` to install. CI does install it, and must not pass without it."""

import importlib.util
import os

import pytest

_NEEDED = ("torch", "transformers", "sentence_transformers")

if not os.getenv("CI") and not all(map(importlib.util.find_spec, _NEEDED)):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's idle threads would spin on the cores that the other test processes need."""
    importlib.import_module("torch").set_num_threads(1)
