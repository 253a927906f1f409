"""The setuptools step that writes the generated C beside the build's other products and compiles it all."""

import functools
import os
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from tilemul_workers._generator.layouts.table import table_source, tile_functions
from tilemul_workers._generator.multiply.kernels import kernel_sources
from tilemul_workers._generator.probes import probe_sources

_WRITTEN = Path(os.path.relpath(Path(__file__).parent.parent / "_c"))
# Unset, a build may end without kernels, and NumPy serves. With `1` that is an error. With `all`, so is an
# instruction set that the toolchain does not know.
_REQUIRED = os.environ.get("TILEMUL_REQUIRE_KERNELS")
_ARCHITECTURES = {"arm64": ["aarch64"], "amd64": ["x86_64"], "universal2": ["aarch64", "x86_64"]}

KERNELS = Extension(
    "tilemul_workers._kernels",
    sources=[],
    include_dirs=[str(_WRITTEN / folder) for folder in ("common", "layouts", "multiply", "rows")],
    libraries=["m"],
    # A contracted multiply-add would change bits; -fno-trapping-math lets compare-and-select vectorize.
    extra_compile_args=[
        *("-std=gnu11", "-O3", "-g0", "-pthread", "-Wall", "-fno-strict-aliasing"),
        *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    ],
    extra_link_args=["-pthread"],
    optional=not _REQUIRED,
)


def _architectures() -> list[str]:
    """The machines that the build is for, which in a cross build are not this one."""
    machine = sysconfig.get_platform().rpartition("-")[2]
    return _ARCHITECTURES.get(machine, [machine])


def _generated(sources_for: Callable[[str], dict[str, str]]) -> dict[str, str]:
    """Name to text. A universal build compiles each file once for each machine, which sees its own part."""
    architectures = _architectures()
    if len(architectures) == 1:
        return sources_for(*architectures)
    joined: defaultdict[str, str] = defaultdict(str)
    for architecture in architectures:
        for name, text in sources_for(architecture).items():
            joined[name] += f"#ifdef __{architecture}__\n{text}\n#endif\n"
    return joined


def _sources(left_out: Collection[str], architecture: str) -> dict[str, str]:
    tiles = table_source(tile_functions(architecture, left_out))
    return kernel_sources(architecture, left_out) | {"layout_tiles.c": tiles}


def _write_sources(folder: Path, left_out: Collection[str]) -> list[str]:
    binding = cffi.FFI()
    binding.cdef("".join(header.read_text() for header in sorted(_WRITTEN.glob("*/api_*.h"))))
    binding.set_source(KERNELS.name, '#include "tilemul.h"\n#include "api_words.h"')
    binding.emit_c_code(str(folder / "binding.c"))
    generated = _generated(functools.partial(_sources, left_out))
    for name, text in generated.items():
        (folder / name).write_text(text)
    paths = [*(folder / name for name in [*generated, "binding.c"]), *sorted(_WRITTEN.glob("*/*.c"))]
    return [str(path) for path in paths if path.suffix == ".c"]


class BuildKernels(build_ext):
    """Generates the kernels that the toolchain can build, and compiles their files side by side."""

    def finalize_options(self) -> None:
        # Only such a wheel names the module `.abi3.so`. In a checkout, an earlier build would hide it.
        wheel = self.distribution.get_option_dict("bdist_wheel")
        KERNELS.py_limited_api = "py_limited_api" in wheel
        super().finalize_options()

    def _unknown_features(self, ext: Extension, folder: Path) -> list[str]:
        """The instruction sets whose probes do not compile."""
        unknown = []
        for feature, text in _generated(probe_sources).items():
            probe = folder / f"probe_{feature}.c"
            probe.write_text(text)
            flags = [*ext.extra_compile_args, "-w"]
            try:
                self.compiler.compile(
                    [str(probe)], self.build_temp, include_dirs=ext.include_dirs, extra_postargs=flags
                )
            except CompileError:
                if _REQUIRED == "all":
                    raise
                self.warn(f"this toolchain cannot build the {feature} kernels, so they are left out")
                unknown.append(feature)
        return unknown

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp) / "generated"
        folder.mkdir(parents=True, exist_ok=True)
        ext.include_dirs.append(str(folder))
        ext.sources = list(_write_sources(folder, self._unknown_features(ext, folder)))
        compile_in_turn = self.compiler.compile

        def compile_together(sources: list[str], **flags: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **flags)[0], sources))

        self.compiler.compile = compile_together
        try:
            super().build_extension(ext)
        finally:
            ext.sources = []  # generated files belong in no sdist
