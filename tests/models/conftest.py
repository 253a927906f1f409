"""PyTorch is too large for `make test` to install. CI does install it, and must not pass without it."""

import importlib.util
import os

_NEEDED = ("torch", "transformers", "sentence_transformers")

if not os.getenv("CI") and not all(map(importlib.util.find_spec, _NEEDED)):
    collect_ignore_glob = ["test_*.py"]
