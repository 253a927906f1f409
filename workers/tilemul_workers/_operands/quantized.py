"""Quantized operands. A kernel reads their codes where it can, and otherwise their float32 weights."""

from collections.abc import Hashable

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.quantized import Quantized, row_blocks
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._operands import norms
from tilemul_workers._operands.norms import Norms, Summing
from tilemul_workers._operands.side import Conversion, Side

_WORD_OF_ANY_GROUP = 128  # a cut along the inputs at a multiple of this splits no group and no byte


def _inputs(weights: Quantized, inputs: slice) -> Quantized:
    """Some inputs of every output. They begin at a multiple of `_WORD_OF_ANY_GROUP`."""
    start, stop, _ = inputs.indices(weights.inputs)
    if stop - start == weights.inputs:
        return weights
    size, bits = weights.group_size, weights.bits
    groups = slice(start // size, -(-stop // size)) if size else slice(None)
    arrays = {name: array[:, groups] for name, array in weights.arrays.items()}
    arrays["codes"] = weights.codes[:, start * bits // 8 : -(-stop * bits // 8)]
    return Quantized._trusted(**vars(weights) | arrays | {"inputs": stop - start})


def floats_of_inputs(weights: Quantized, inputs: slice | Array) -> Array:
    """The float32 weights of any inputs, as rows."""
    wanted = np.arange(weights.inputs)[inputs]
    if not len(wanted):
        return np.empty((0, len(weights)), np.float32)
    start = int(wanted.min()) // _WORD_OF_ANY_GROUP * _WORD_OF_ANY_GROUP
    part = _inputs(weights, slice(start, int(wanted.max()) + 1))
    floats = np.empty((len(weights), len(wanted)), np.float32)
    for rows in row_blocks(*part.shape):
        floats[rows] = part[rows].dequantize()[:, wanted - start]
    return floats.T


def _shifted(weights: Quantized, shifts: Array) -> Quantized:
    """The outputs times 2 to these powers. Only the scale of a group of zeros can overflow."""
    arrays = {
        name: norms.shifted(array, shifts).clip(np.finfo(array.dtype).min, np.finfo(array.dtype).max)
        for name, array in weights.arrays.items()
        if name in ("scales", "offsets")
    }
    return Quantized._trusted(**vars(weights) | arrays)


class QuantizedSide(Side[Quantized]):
    """A `Quantized`. In the usual product, `x @ w.T`, its lines are the outputs."""

    __slots__ = ()

    @property
    def has_groups(self) -> bool:
        return self.transposed == self.matrix.transposed

    def key(self) -> Hashable:
        return Side.key(self), self.is_reused or self.grouping

    def read(self, conversion: Conversion, lines: slice, depth: slice) -> Array | Quantized:
        weights = self.matrix.T if self.matrix.transposed else self.matrix
        where = lines if self.picked is None else self.picked[lines]
        if not self.has_groups:
            return self.converted(conversion, floats_of_inputs(weights[depth], where), lines)
        part = _inputs(weights[where], depth)
        if not conversion.keeps_groups:
            return self.converted(conversion, part.dequantize(), lines)
        return part if (shifts := self.shifts(conversion)) is None else _shifted(part, shifts[lines, None])

    def layout_like(self, layout: ShardLayout) -> ShardLayout:
        return super().layout_like(layout)._replace(grouping=layout.grouping)

    def values(self) -> Array:
        return self.matrix.codes

    def _norms(self, summing: Summing) -> Norms:
        floats = Conversion("float32")
        blocks = [*row_blocks(self.lines, self.depth)] if self.has_groups else []
        parts = (np.asarray(self.read(floats, lines, slice(None))) for lines in blocks or [slice(None)])
        return norms.joined([norms.of_dense(part, summing) for part in parts])
