"""Runs the README's first example on an installed `tilemul-library`, which has kernels and no Ray."""

import contextlib
import importlib.util
import re
import tempfile
from pathlib import Path

from tilemul_workers._engine.native import families

README = Path(__file__).resolve().parent.parent / "README.md"

if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ("ray", "fastapi", "tilemul_service")))
    assert "portable" in families(), "the wheel holds no kernels"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1], {})
    print(f"the library's wheel: right, on {families()[0]}")
