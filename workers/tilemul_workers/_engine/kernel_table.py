"""Every implementation, in the order that dispatch tries them. The generator writes C from the same rows.

All of one instruction set's tuning is its row of `TARGETS`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilemul_workers._engine.schemes import GROUP_LINES, SCHEMES, Scheme


@dataclass(frozen=True, eq=False)
class Device:
    """The device seam: what runs a family of kernels. Its rates are rough, for one core, and for planning."""

    name: str
    works_in_blocks: bool  # if not, a tile's temporaries are as large as all its scores
    read_bytes_per_second: float
    scores_per_second: float
    exact_scores_per_second: float  # where they are integers, or are selected from
    checked_operations_per_second: float  # on 128-bit sums
    sparse_share: float  # of the dense rate
    selecting_share: float = 1  # of the time that a core takes to select
    tile_result_bytes: int = 16 << 20  # the most in one tile's result


CPU = Device("cpu", True, 20e9, 2e9, 2e9, 2e9, 0.25)
# The reference keeps integers exact with Python's own, and sorts whole rows to select.
NUMPY = Device("numpy", False, 20e9, 2e9, 5e6, 2e7, 0.01)
# A whole card counts as one core. These rates only size tiles: `gpu_choice.py` goes by the card's own.
GPU = Device("gpu", True, 1e12, 2e11, 5e11, 0, 0, 0.02, 256 << 20)
GPU_FEATURES = frozenset({"cuda"})


@dataclass(frozen=True, eq=False)
class Target:
    """One kernel family."""

    family: str
    architecture: str | None
    vector_bytes: int
    registers: int
    strip_panels: tuple[int, ...]  # for a tile of 1, 2, ... rows: how many 64-byte panels it spans
    group_rows: int  # the tallest tile that reads quantized weights
    f32_gops: float  # a rough rate for one core, for planning alone
    device: Device = CPU


# A tile holds rows x panels x 64 bytes of sums in registers, and needs at least eight vectors of them to hide
# the latency of a multiply-add. The taller half of the tiles must span equal widths, as they share strips.
TARGETS = {
    target.family: target
    for target in (
        Target("avx512", "x86_64", 64, 32, (8, 4, 4, 3, 3, 3, 3, 3), 8, 130),
        Target("avx2", "x86_64", 32, 16, (4, 2, 2, 1, 1, 1), 4, 80),
        Target("neon", "aarch64", 16, 32, (4, 2, 1, 1, 1, 1), 6, 35),
        Target("portable", None, 16, 16, (1, 1), 1, 1),
        Target("numpy", None, 0, 0, (1,) * 8, 8, 20, NUMPY),
        Target("cuda", "nvptx", 0, 0, (8,) * 8, 0, 30_000, GPU),
    )
}


class MatrixUnit(NamedTuple):
    """Instructions that multiply whole tiles. A kernel with them leaves few rows to that of `base`."""

    base: str  # a feature
    speedup: float  # a guess, for planning
    source: str  # in `_c/multiply/`
    multiply: str = ""


MATRIX_UNITS = {
    "amx_int8": MatrixUnit("avx512_vnni", 4, "amx.inc", "tm_amx_dpbusd"),
    "amx_bf16": MatrixUnit("avx512_bf16", 4, "amx.inc", "tm_amx_dpbf16ps"),
    "neon_i8mm": MatrixUnit("neon_dot", 1.5, "i8mm.inc"),
}
"""By feature."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One scheme in one family."""

    target: Target
    scheme: Scheme
    feature: str  # what the CPU must have
    instruction: str  # the multiply-accumulate that it is built on; see `_generator/multiply/instructions.py`

    @property
    def name(self) -> str:
        return f"{self.feature}_{self.scheme.name}"

    @property
    def rows(self) -> int:
        """The height of its tallest tile."""
        return self.target.group_rows if self.scheme.kind == "groups" else len(self.target.strip_panels)

    @property
    def forms(self) -> tuple[str, str]:
        """The packed forms of the narrow and the wide side."""
        return self.scheme.gpu_forms if self.target.device is GPU else self.scheme.forms

    def columns(self, rows: int) -> int:
        """The width of the tile that serves a product with so many rows."""
        if self.scheme.kind == "groups":
            return GROUP_LINES
        panels = self.target.strip_panels[max(1, min(rows, self.rows)) - 1]
        return max(16, panels * (8 if self.scheme.sums in ("float64", "int128") else 16))

    @property
    def operations_per_second(self) -> float:
        if self.instruction == "checked":
            return self.target.device.checked_operations_per_second
        if self.scheme.kind == "bands":  # bound by memory, at one operation for about six bytes
            return self.target.device.read_bytes_per_second / 6
        sparse = self.target.device.sparse_share if self.scheme.kind == "sparse" else 1
        speedup = MATRIX_UNITS[self.feature].speedup if self.feature in MATRIX_UNITS else 1
        return self.target.f32_gops * 1e9 * _RELATIVE_RATES[self.instruction] * sparse * speedup


_RELATIVE_RATES = {"f32": 1, "f64": 0.5, "bf16_pairs": 2, "s16_pairs": 1.6, "byte_windows": 2.5}
_RELATIVE_RATES |= {"u8_quads": 4, "s8_quads": 4, "plain_quads": 0.5, "mma": 12, "nibble_pairs": 2.5}
_RELATIVE_RATES |= {"f32_differences": 0.7, "f64_differences": 0.35}

# By family: the feature and the instruction for 8-bit sums, and for the top-k scan. The scan chooses its own
# quantization, so it can keep queries small enough for 16-bit sums; see `_generator/multiply/windows.py`.
_BYTE_INSTRUCTIONS: dict[str, list[tuple[str, str, str | None]]] = {
    "avx512": [("avx512_vnni", "u8_quads", "u8_quads"), ("avx512", "s16_pairs", "byte_windows")],
    "avx2": [("avx_vnni", "u8_quads", "u8_quads"), ("avx2", "s16_pairs", "byte_windows")],
    "neon": [("neon_dot", "s8_quads", "s8_quads"), ("neon", "plain_quads", "plain_quads")],
    "portable": [("portable", "plain_quads", "plain_quads")],
    "numpy": [("numpy", "plain_quads", None)],
    "cuda": [("cuda", "mma", "mma")],
}
_INSTRUCTIONS_BY_SUMS = {"float32": "f32", "float64": "f64", "int128": "checked"}
_GROUP_INSTRUCTIONS = {"s16_pairs": "nibble_pairs"}  # where they differ from those for 8-bit sums


def _kernels(target: Target, scheme: Scheme) -> list[Kernel]:
    if scheme.kind == "groups":
        rows = _BYTE_INSTRUCTIONS[target.family] if target.group_rows else []
        return [Kernel(target, scheme, name, _GROUP_INSTRUCTIONS.get(own, own)) for name, own, _ in rows]
    if scheme.name == "bf16":
        return [Kernel(target, scheme, "avx512_bf16", "bf16_pairs")] if target.family == "avx512" else []
    if target.device is GPU and (scheme.sparse_sides or scheme.sums == "int128"):
        return []
    if scheme.kind in ("pruned", "bands") and target.device is NUMPY:
        return []
    if scheme.sums != "int32":
        name = _INSTRUCTIONS_BY_SUMS[scheme.sums] + "_differences" * scheme.differences
        return [Kernel(target, scheme, target.family, name)]
    return [
        Kernel(target, scheme, feature, instruction)
        for feature, exact, scan in _BYTE_INSTRUCTIONS[target.family]
        if (instruction := scan if scheme.kind == "scan" else exact)
    ]


def _with_matrix_units(kernel: Kernel) -> list[Kernel]:
    """A kernel, after any that adds matrix instructions to it. Groups of 32 are too short for those."""
    features = [name for name, unit in MATRIX_UNITS.items() if unit.base == kernel.feature]
    return [*(replace(kernel, feature=name) for name in features if kernel.scheme.kind != "groups"), kernel]


def unbuilt(feature: str) -> str:
    """What a machine lists in place of a feature that its CPU has, but its toolchain could not build for."""
    return f"unbuilt_{feature}"


KERNELS = tuple(
    kernel
    for target in TARGETS.values()
    for scheme in SCHEMES.values()
    for plain in _kernels(target, scheme)
    for kernel in _with_matrix_units(plain)
)
