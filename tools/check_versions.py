"""Runs the tests on the lowest or the newest versions that pyproject.toml allows.

python tools/check_versions.py {lowest,newest} [PYTEST ARGUMENTS]

`lowest` pins each dependency to its lower bound. `newest` takes conda-forge's newest Python, or the one that
PYTHON_VERSION names, and the newest of each dependency. Where Ray has no build for that Python, the tests
that need a server skip. The environment is kept in build/NAME, and the kernels are built there too.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_PACKAGES = [
    "bm25s",
    "dask",
    "h5py",
    "gguf",
    "httpx",
    "hypothesis",
    "pytest",
    "pytest-timeout",
    "safetensors",
]
TESTS = [
    *("tests/client", "tests/library", "tests/service", "tests/workers"),
    *(f"tests/system/test_{name}.py" for name in ("cli", "local", "same_bits")),
    # These need clients that have versions of their own to ask for.
    *("--ignore=tests/client/test_langchain.py", "--ignore=tests/service/test_inference.py"),
    *("-k", "not onnx"),
]


def run(*command: object) -> None:
    # With the checkout on PYTHONPATH, the tests would never meet what was installed.
    variables = os.environ | {"TILEMUL_REQUIRE_KERNELS": "1", "PYTHONPATH": ""}
    if subprocess.run(list(map(str, command)), cwd=ROOT, env=variables).returncode:
        sys.exit(f"the check failed at: {' '.join(map(str, command))}")


def requirements() -> list[str]:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = declared["project"]
    extra = [
        each for name in ("pandas", "sklearn", "storage") for each in project["optional-dependencies"][name]
    ]
    return sorted({*declared["build-system"]["requires"], *project["dependencies"], *extra})


def lowest(folder: Path) -> list[str]:
    """Makes the environment, and gives what to install in it."""
    run(sys.executable, "-m", "venv", folder)
    return [re.sub(r">=([\d.]+)[^;]*", r"==\1", requirement) for requirement in requirements()]


def newest(folder: Path) -> list[str]:
    if not shutil.which("micromamba"):
        sys.exit("this check needs micromamba on the PATH")
    shutil.rmtree(folder, ignore_errors=True)
    python = f"python={os.environ.get('PYTHON_VERSION', '*')}"
    run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", python, "pip")
    return requirements()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("versions", choices=["lowest", "newest"])
    arguments, tests = parser.parse_known_args()
    folder = ROOT / "build" / arguments.versions
    wanted = {"lowest": lowest, "newest": newest}[arguments.versions](folder)
    python, source = folder / "bin" / "python", folder / "source"
    install = [python, "-m", "pip", "install", "--quiet"]
    run(*install, "--only-binary=:all:", *wanted, *TEST_PACKAGES)
    # From a copy, so that no product of another build is reused.
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info"))
    run(*install, "--no-build-isolation", "--no-deps", "--force-reinstall", source)
    run(python, "-m", "pip", "check")
    run(python, "-c", "import sys, numpy; print('Python', sys.version, 'with NumPy', numpy.__version__)")
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(tests or TESTS))


if __name__ == "__main__":
    main()
