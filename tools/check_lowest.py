"""Installs the lowest version of each dependency that pyproject.toml allows, and runs the tests on them.

python tools/check_lowest.py [PYTEST ARGUMENTS]

The environment is kept in build/lowest. The kernels are built there too, with the lowest setuptools and cffi.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "lowest"
TEST_PACKAGES = ["hypothesis", "pandas", "pytest", "pytest-timeout", "safetensors"]
TESTS = [
    *("tests/client", "tests/library", "tests/service", "tests/workers"),
    *(f"tests/system/test_{name}.py" for name in ("cli", "local", "same_bits")),
    # These need clients that ask for newer versions themselves.
    *("--ignore=tests/client/test_langchain.py", "--ignore=tests/service/test_inference.py"),
    *("-k", "not onnx"),
]


def floors() -> list[str]:
    """Each requirement, pinned to its lower bound."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = declared["build-system"]["requires"] + declared["project"]["dependencies"]
    return sorted({re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in requirements})


def run(*command: object) -> None:
    variables = os.environ | {"TILEMUL_REQUIRE_KERNELS": "1"}
    if subprocess.run(list(map(str, command)), cwd=ROOT, env=variables).returncode:
        sys.exit(f"the check of the lowest versions failed at: {' '.join(map(str, command))}")


def main() -> None:
    python, source = FOLDER / "bin" / "python", FOLDER / "source"
    run(sys.executable, "-m", "venv", FOLDER)
    run(python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *floors(), *TEST_PACKAGES)
    # From a copy, so that no product of another build is reused.
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info"))
    run(
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-deps",
        "--force-reinstall",
        source,
    )
    run(python, "-m", "pip", "check")
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(sys.argv[1:] or TESTS))


if __name__ == "__main__":
    main()
