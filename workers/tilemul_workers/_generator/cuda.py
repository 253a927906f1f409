"""Writes the CUDA source: the templates in `_c/cuda/`, and the entry points that the table's rows need.

It is compiled at start-up, for the card at hand, so a build needs no CUDA toolkit.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilemul_workers._engine import gpu_shapes as shapes
from tilemul_workers._engine.kernel_table import GPU, KERNELS
from tilemul_workers._engine.schemes import RUN_DEPTH, Scheme

_FOLDER = Path(__file__).parents[1] / "_c" / "cuda"
_FILES = ("arguments", "instructions", "numbers", "floats", "bytes", "epilogue", "selection", "scan")
_REALS = {"float32": ("float", 4), "float64": ("double", 8)}


class Entry(NamedTuple):
    """One function that the host can launch."""

    name: str
    body: str  # the template that it calls
    arguments: str  # its struct in `arguments.cuh`
    shared_type: str = ""
    shared_bytes: int = 0
    blocks: int | str = 1  # that should fit one multiprocessor together, which bounds its registers


def sums_name(sums: str, *, differences: bool) -> str:
    """How the names of entries that sum in a float type end."""
    return f"{sums}_differences" if differences else sums


def _float_entries(sums: str, differences: bool) -> Iterator[Entry]:
    (real, size), name = _REALS[sums], sums_name(sums, differences=differences)
    both, stage = f"{real}, {str(differences).lower()}", shapes.PANEL_LINES * shapes.STAGE_DEPTH * size
    yield Entry(f"widen_{sums}", f"widen<{real}>", "Conversion")
    padded = stage + shapes.PANEL_LINES * size
    yield Entry(f"spread_{sums}", f"spread<{real}>", "Conversion", f"SpreadShared<{real}>", padded)
    panels = f"MultiplyShared<{real}>", 2 * shapes.STAGES * stage, f"(MULTIPLY_BLOCKS<{both}>)"
    yield Entry(f"multiply_{name}", f"multiply<{both}>", "Multiplication", *panels)
    chains = f"FewShared<{real}>", shapes.FEW_ROWS * shapes.THREADS * size
    yield Entry(f"multiply_few_{name}", f"multiply_few<{both}>", "Multiplication", *chains)


def _byte_blocks() -> Iterator[tuple[int, int, int]]:
    """For each height of block: that, the bytes of its stages, and how many should run together."""
    for rows in shapes.BYTE_BLOCK_ROWS:
        stages = shapes.STAGES * (shapes.BLOCK_LINES + rows) * shapes.BYTE_STAGE_DEPTH
        yield rows, stages, 3 if rows == shapes.FRAGMENT_LINES else 1


def _byte_entries() -> Iterator[Entry]:
    yield Entry("interleave", "interleave", "Fragmenting")
    for rows, stages, blocks in _byte_blocks():
        shared = f"ByteBlock<{rows}>::Stages", stages, blocks
        yield Entry(f"multiply_bytes_{rows}", f"multiply_bytes<{rows}>", "Multiplication", *shared)


def _scan_entries(differences: bool) -> Iterator[Entry]:
    yield Entry("quantize", "quantize", "Fragmenting")
    for sums, (real, _) in _REALS.items():
        both = f"{real}, {str(differences).lower()}"
        yield Entry(f"aim_{sums}", f"aim<{real}>", "Scan")
        yield Entry(f"rescore_{sums_name(sums, differences=differences)}", f"rescore<{both}>", "Scan")
        for rows, stages, blocks in _byte_blocks():
            beside = 16 * (shapes.BLOCK_LINES + rows + shapes.THREADS + 1)
            shared = f"ScanShared<{rows}>", stages + beside, blocks
            yield Entry(f"scan_{sums}_{rows}", f"scan<{real}, {rows}>", "Scan", *shared)


def _entries_of(scheme: Scheme) -> Iterator[Entry]:
    if scheme.kind == "scan":
        return _scan_entries(scheme.differences)
    return _byte_entries() if scheme.sums == "int32" else _float_entries(scheme.sums, scheme.differences)


ENTRIES = {
    entry.name: entry
    for entry in (
        Entry("finish", "finish", "Finishing"),
        Entry("list_passing", "list_passing", "Selection"),
        Entry("keep_best", "keep_best", "Selection", "KeepShared", 24 * shapes.SORTED_SCORES + 8),
        *(entry for kernel in KERNELS if kernel.target.device is GPU for entry in _entries_of(kernel.scheme)),
    )
}


def written(name: str) -> str:
    """One of the files that are written by hand."""
    return (_FOLDER / f"{name}.cuh").read_text()


def _definition(entry: Entry) -> str:
    check = f'static_assert(sizeof({entry.shared_type}) == {entry.shared_bytes}, "{entry.name}");\n'
    return (
        f"{check * bool(entry.shared_bytes)}"
        f'extern "C" __global__ void __launch_bounds__(THREADS, {entry.blocks})\n'
        f"{entry.name}_entry(const __grid_constant__ {entry.arguments} job) {{ {entry.body}(job); }}\n"
    )


@functools.cache
def cuda_source() -> str:
    constants = {name: value for name, value in vars(shapes).items() if type(value) is int}
    return "".join(
        [
            "#define POINTER(type) type *\n",
            *(f"constexpr int {name} = {value};\n" for name, value in constants.items()),
            f"constexpr int RUN_DEPTH = {RUN_DEPTH};\n",
            *(f'#line 1 "{name}.cuh"\n{written(name)}' for name in _FILES),
            '#line 1 "entries"\n',
            *map(_definition, ENTRIES.values()),
        ]
    )
