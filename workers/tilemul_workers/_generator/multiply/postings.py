"""Writes the kernels of a sparse wide side. They are plain C, included once for each type and family."""

from tilemul_workers._engine.kernel_table import Kernel

_TYPES = {
    "f32": ("float", "float", "__builtin_fmaf(a, b, sum)"),
    "f64": ("double", "double", "__builtin_fma(a, b, sum)"),
    "checked": ("int64_t", "tm_int128", "tm_checked_add(sum, (tm_int128)(a) * (b))"),
}
METHODS = {"postings": ("accumulate", "match"), "pruned": ("prune", "match"), "bands": ("bands", "band")}
"""By kind of scheme: its file in `_c/multiply/`, and its function's field in `tm_kernel`."""

_KERNEL = """
#define VALUE {value}
#define SUM {sum}
#define ADD(sum, a, b) {add}
#define {macro} {name}_{field}
#include "{method}.inc"
"""


def postings_function(kernel: Kernel) -> str:
    (value, total, add), (method, field) = _TYPES[kernel.instruction], METHODS[kernel.scheme.kind]
    return _KERNEL.format(
        value=value, sum=total, add=add, macro=method.upper(), name=kernel.name, method=method, field=field
    )
