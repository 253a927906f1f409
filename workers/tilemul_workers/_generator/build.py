"""The setuptools step that writes the generated C beside the build's other products and compiles it all."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from tilemul_workers._generator.sources import generated_sources

_WRITTEN = Path(os.path.relpath(Path(__file__).parent.parent / "_c"))

KERNELS = Extension(
    "tilemul_workers._kernels",
    sources=[],
    include_dirs=[str(_WRITTEN / folder) for folder in ("common", "layouts", "multiply")],
    libraries=["m"],
    # A contracted multiply-add would change bits; -fno-trapping-math lets compare-and-select vectorize.
    extra_compile_args=[
        *("-std=gnu11", "-O3", "-g0", "-pthread", "-Wall", "-fno-strict-aliasing"),
        *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    ],
    extra_link_args=["-pthread"],
    # Without a compiler the NumPy path serves. The project's own builds set this to see every failure.
    optional=not os.environ.get("TILEMUL_REQUIRE_KERNELS"),
)


def _architecture() -> str:
    """The machine that the build is for, which in a cross build is not this one."""
    machine = sysconfig.get_platform().rpartition("-")[2]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


def _write_sources(folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    binding = cffi.FFI()
    binding.cdef("".join(header.read_text() for header in sorted(_WRITTEN.glob("*/api_*.h"))))
    binding.set_source(KERNELS.name, '#include "tilemul.h"')
    binding.emit_c_code(str(folder / "binding.c"))
    generated = generated_sources(_architecture())
    for name, text in generated.items():
        (folder / name).write_text(text)
    paths = [*(folder / name for name in [*generated, "binding.c"]), *sorted(_WRITTEN.glob("*/*.c"))]
    return [str(path) for path in paths if path.suffix == ".c"]


class BuildKernels(build_ext):
    """Compiles the files side by side, which setuptools does only for separate extensions."""

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp) / "generated"
        ext.include_dirs.append(str(folder))
        ext.sources = list(_write_sources(folder))
        compile_in_turn = self.compiler.compile

        def compile_together(sources: list[str], **flags: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **flags)[0], sources))

        self.compiler.compile = compile_together
        try:
            super().build_extension(ext)
        finally:
            ext.sources = []  # generated files belong in no sdist
