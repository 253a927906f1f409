"""Generates the kernels and compiles them. All else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

sys.path.insert(0, str(Path(__file__).parent / "workers"))
from tilemul_workers._generator.build import KERNELS, BuildKernels

setup(
    packages=[
        package
        for folder in ("client", "service", "workers")
        for package in find_packages(folder, include=["tilemul*"])
    ],
    ext_modules=[KERNELS],
    cmdclass={"build_ext": BuildKernels},
)
