"""Builds the SDK and the library from their folders beside this one. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "workers"))
from tilemul_workers._generator.build import KERNELS, BuildKernels

setup(
    packages=[
        package
        for folder in ("../client", "../workers")
        for package in find_packages(folder, include=["tilemul*"])
    ],
    ext_modules=[KERNELS],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
