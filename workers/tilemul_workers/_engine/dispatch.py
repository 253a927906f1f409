"""Walks the kernel table and takes the first row that accepts. Every refusal has a reason."""

import functools
from dataclasses import dataclass
from typing import Literal

from tilemul_workers._engine.kernel_table import GPU, KERNELS, Kernel, unbuilt
from tilemul_workers._engine.schemes import Scheme

_EXACT_BITS = {"float32": 24, "float64": 53}

NO_GPU = "no GPU is in use; ask for one with gpus=1 or --gpus 1, and if it is refused the log says why"


@dataclass(frozen=True)
class Needs:
    """What dispatch knows of a product."""

    sums: Literal["float32", "float64", "integer"]
    narrow: str  # the sides' own types
    wide: str
    sparse_sides: int = 0
    fits_bytes: bool = False  # integers: both sides' values fit 8 bits
    sum_bits: int = 0  # integers: no sum, whole or partial, needs more bits than this beside its sign
    # Why no score may be skipped under a bound: by the 8-bit scan, or for two sparse sides by pruning.
    scan_refusal: str | None = "neither top_k nor a threshold was asked for"
    fast: bool = False
    family: str | None = None
    differences: bool = False
    bands_refusal: str | None = "the sparse operand is not multiplied by vectors"
    quantizes_rows: bool = False


def _integer_refusal(scheme: Scheme, needs: Needs) -> str | None:
    if scheme.sums == "int32":
        return None if needs.fits_bytes else "the values do not fit 8 bits"
    if scheme.sums == "int128":
        return None
    if scheme.wide != scheme.sums:
        return "it multiplies floats, and both operands are integers"
    if needs.sum_bits > _EXACT_BITS[scheme.sums]:
        return f"sums may need {needs.sum_bits} bits, and {scheme.sums} holds {_EXACT_BITS[scheme.sums]}"
    return None


def _float_refusal(scheme: Scheme, needs: Needs) -> str | None:
    if scheme.sums != needs.sums:
        return f"it sums in {scheme.sums}, and this product sums in {needs.sums}"
    wide = "int8" if needs.wide in ("uint8", "bool") else needs.wide
    if scheme.wide not in (wide, scheme.sums):
        return f"it reads a packed {scheme.wide} side, and that side is {needs.wide}"
    if scheme.narrow == "bfloat16" and needs.narrow != "bfloat16":
        return f"it needs bfloat16 on both sides, and one is {needs.narrow}"
    if scheme.narrow == "bfloat16" and not needs.fast:
        return 'it pairs terms and flushes subnormals, which needs mode="fast"'
    return None


def _scheme_refusal(scheme: Scheme, needs: Needs) -> str | None:
    if needs.sparse_sides != scheme.sparse_sides:
        return ("neither operand is sparse", "one operand is sparse", "both operands are sparse")[
            needs.sparse_sides
        ]
    if needs.differences != scheme.differences:
        return f"the metric is {'' if needs.differences else 'not '}euclidean"
    if needs.quantizes_rows or scheme.kind == "groups":
        is_wanted = needs.quantizes_rows and scheme.kind == "groups"
        return None if is_wanted else f"quantize_activations is {'' if needs.quantizes_rows else 'not '}set"
    if scheme.kind == "bands" and needs.bands_refusal:
        return needs.bands_refusal
    if scheme.kind == "scan":
        return needs.scan_refusal
    if scheme.kind == "pruned" and needs.scan_refusal:
        return needs.scan_refusal
    return (_integer_refusal if needs.sums == "integer" else _float_refusal)(scheme, needs)


def _machine_refusal(kernel: Kernel, family: str | None, features: frozenset[str]) -> str | None:
    if family not in (None, kernel.target.family):
        return f"kernel={family!r} was asked for"
    if kernel.feature in features:
        return None
    if kernel.target.device is GPU:
        return NO_GPU
    if unbuilt(kernel.feature) in features:
        return f"the toolchain that built Tilemul lacks {kernel.feature}; reinstall with a newer one"
    return f"the CPU lacks {kernel.feature}" if "portable" in features else "no kernels were compiled"


def refusal(kernel: Kernel, needs: Needs, features: frozenset[str]) -> str | None:
    return _scheme_refusal(kernel.scheme, needs) or _machine_refusal(kernel, needs.family, features)


@functools.lru_cache(maxsize=1024)
def choose(needs: Needs, features: frozenset[str]) -> Kernel | None:
    return next((kernel for kernel in KERNELS if not refusal(kernel, needs, features)), None)


def rejections(chosen: Kernel, needs: Needs, features: frozenset[str]) -> dict[str, str]:
    why = ": its bounds should skip most products" if chosen.scheme.kind == "pruned" else ""
    return {
        kernel.name: refusal(kernel, needs, features)
        or f"it could serve, but {chosen.name} comes first{why * (kernel.scheme.kind == 'postings')}"
        for kernel in KERNELS
        if kernel != chosen
    }


@functools.lru_cache(maxsize=1024)
def kernel_for(scheme: str, family: str | None, features: frozenset[str]) -> Kernel | None:
    """One machine's best kernel for a scheme that is already chosen: nodes may differ in their CPUs."""
    for kernel in KERNELS:
        if kernel.scheme.name == scheme and not _machine_refusal(kernel, family, features):
            return kernel
    return None


def runs_alike(kernel: Kernel, family: str | None, features: frozenset[str]) -> bool:
    """Whether a node would read this kernel's shards and give its bits: whether it is the same device."""
    own = kernel_for(kernel.scheme.name, family, features)
    return own is not None and own.target.device is kernel.target.device


def why_none(needs: Needs, features: frozenset[str]) -> str | None:
    """Why no kernel of the forced family serves: the reason of its most general one."""
    suited = [
        kernel
        for kernel in KERNELS
        if kernel.target.family == needs.family and not _scheme_refusal(kernel.scheme, needs)
    ]
    return refusal(suited[-1], needs, features) if suited else "a GPU has no sums wider than 53 bits"
