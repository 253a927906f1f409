"""The ways to do a product's arithmetic, whatever the CPU.

A scheme fixes the types in which the two sides reach a kernel and the type of its sums. The engine computes
`out[i, j] = sum(narrow[i, :] * wide[j, :])`: both sides are lines by depth, the narrow side's lines are the
rows, and the wide side's lines, packed into panels, are the columns.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the build reads this file without NumPy
    from tilemul._contract.dtypes import DType

RUN_DEPTH = 256
"""Float sums are chains of fused multiply-adds over this much depth. Changing it changes results."""

GROUP_DEPTH = 65_536
"""Depth is split at multiples of this. It also keeps a uint8 by int8 sum inside int32: 255 * 128 * 2**16."""


@dataclass(frozen=True)
class Panel:
    """The layout of one packed type: `[slab of depth][panel of lines][step of depth][line][element]`."""

    element_bytes: int
    lines: int
    step_depth: int  # how many neighbours along depth share a 32-bit word, as dot-product instructions want
    slab_depth: int


PANELS = {
    "float64": Panel(8, 8, 1, RUN_DEPTH),
    "int64": Panel(8, 8, 1, RUN_DEPTH),
    "float32": Panel(4, 16, 1, RUN_DEPTH),
    "float16": Panel(2, 16, 1, RUN_DEPTH),
    "bfloat16": Panel(2, 16, 2, 2 * RUN_DEPTH),
    "int8": Panel(1, 16, 4, 4 * RUN_DEPTH),
}

GROUP_LINES = 32
"""The width of a panel of quantized weights."""

SPARSE_PANEL_LINES = (1, 8, 16, 32, 64)
"""The widths in which a sparse matrix's dense partner may be packed."""


@dataclass(frozen=True)
class Scheme:
    """One way to do the arithmetic: the types of the two sides as a kernel reads them, and of the sums."""

    name: str
    kind: Literal["dense", "groups", "scan", "bands", "sparse", "postings", "pruned"]
    narrow: str
    wide: str
    sums: str
    differences: bool = False  # it sums squared differences, and not products

    @property
    def sparse_sides(self) -> int:
        return {"bands": 1, "sparse": 1, "postings": 2, "pruned": 2}.get(self.kind, 0)

    @property
    def reads_groups(self) -> bool:
        """Whether quantized weights may stay quantized in its wide side."""
        return self.kind == "groups" or (self.kind, self.wide) == ("dense", "float32")

    def transposes_rows(self, dtype: "DType") -> bool:
        """Whether threads can transpose such rows as they copy them: they need no converting or padding."""
        return dtype == self.narrow and PANELS[self.wide].step_depth == 1

    @property
    def forms(self) -> tuple[str, str]:
        """The packed forms of the narrow and the wide side."""
        return ("rows", "centred") if self.kind == "scan" and self.differences else _FORMS[self.kind]

    @property
    def gpu_forms(self) -> tuple[str, str]:
        if self.kind == "scan":
            return "rows", "gpu_centred" if self.differences else "gpu_scan"
        return "rows", "gpu_fragments" if self.sums == "int32" else "gpu_rows"


_FORMS = {
    "dense": ("rows", "panels"),
    "groups": ("rows", "groups"),
    "scan": ("rows", "scan"),
    "bands": ("rows", "bands"),
    "sparse": ("csr", "columns"),
    "postings": ("csr", "postings"),
    "pruned": ("csr", "ranked"),
}


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("scan", "scan", "uint8", "int8", "int32"),
        Scheme("distance_scan", "scan", "uint8", "int8", "int32", differences=True),
        Scheme("u8_s8", "dense", "uint8", "int8", "int32"),
        Scheme("s8_groups", "groups", "int8", "int8", "float32"),
        Scheme("bf16", "dense", "bfloat16", "bfloat16", "float32"),
        Scheme("f32_s8", "dense", "float32", "int8", "float32"),
        Scheme("f32_bf16", "dense", "float32", "bfloat16", "float32"),
        Scheme("f32_f16", "dense", "float32", "float16", "float32"),
        Scheme("f32", "dense", "float32", "float32", "float32"),
        Scheme("f64_s8", "dense", "float64", "int8", "float64"),
        Scheme("f64_bf16", "dense", "float64", "bfloat16", "float64"),
        Scheme("f64_f16", "dense", "float64", "float16", "float64"),
        Scheme("f64_f32", "dense", "float64", "float32", "float64"),
        Scheme("f64", "dense", "float64", "float64", "float64"),
        Scheme("i64", "dense", "int64", "int64", "int128"),
        Scheme("distance_f32_bf16", "dense", "float32", "bfloat16", "float32", differences=True),
        Scheme("distance_f32_f16", "dense", "float32", "float16", "float32", differences=True),
        Scheme("distance_f32", "dense", "float32", "float32", "float32", differences=True),
        Scheme("distance_f64_bf16", "dense", "float64", "bfloat16", "float64", differences=True),
        Scheme("distance_f64_f16", "dense", "float64", "float16", "float64", differences=True),
        Scheme("distance_f64_f32", "dense", "float64", "float32", "float64", differences=True),
        Scheme("distance_f64", "dense", "float64", "float64", "float64", differences=True),
        Scheme("sparse_vector_f32", "bands", "float32", "float32", "float32"),
        Scheme("sparse_vector_f64", "bands", "float64", "float64", "float64"),
        Scheme("sparse_f32", "sparse", "float32", "float32", "float32"),
        Scheme("sparse_f64", "sparse", "float64", "float64", "float64"),
        Scheme("sparse_i64", "sparse", "int64", "int64", "int128"),
        Scheme("pruned_f32", "pruned", "float32", "float32", "float32"),
        Scheme("pruned_f64", "pruned", "float64", "float64", "float64"),
        Scheme("postings_f32", "postings", "float32", "float32", "float32"),
        Scheme("postings_f64", "postings", "float64", "float64", "float64"),
        Scheme("postings_i64", "postings", "int64", "int64", "int128"),
    )
}
"""Fastest first."""
