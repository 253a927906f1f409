"""Tile functions for moves that are contiguous along axis 0 on one side only: gathers and scatters.

Each is written in the IR in the plainest way, with one whole offset a lane, and the passes do the rest.
They go lane by lane: x86's gather and scatter instructions are no quicker than plain loads and stores.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tilemul_workers._generator.layouts.function import ELEMENT_BYTES, TileFunction, block, loop
from tilemul_workers._generator.layouts.ir.nodes import Access, Let, Loop, Node, Op, Program, lanes, variable
from tilemul_workers._generator.layouts.ir.passes import optimize
from tilemul_workers._generator.layouts.ir.text import expression_text
from tilemul_workers._generator.layouts.vectors import Vectors

_UNROLLS = (4, 1)


@dataclass(frozen=True)
class StridedKernel:
    vectors: Vectors
    element_bytes: int
    scatters: bool
    unroll: int

    @property
    def lanes(self) -> int:
        return 4 if self.vectors.family == "portable" else self.vectors.bytes // self.element_bytes

    @property
    def name(self) -> str:
        operation = "scatter" if self.scatters else "gather"
        return f"{operation}_u{8 * self.element_bytes}_{self.unroll}x{self.lanes}_{self.vectors.family}"

    def program(self) -> Program:
        packed, strided = ("from", "to") if self.scatters else ("to", "from")
        i, j, k = map(variable, "ijk")

        def line(side: str) -> Node:
            return j * variable(f"{side}1") + k * variable(f"{side}2")

        def access(first: int) -> Access:
            offsets = (
                (i + (first + lane)) * variable(f"{strided}0") + line(strided) for lane in range(self.lanes)
            )
            vector = variable(packed) + (i + first) * self.element_bytes + line(packed)
            return Access(self.scatters, vector, variable(strided), lanes(offsets))

        step = self.unroll * self.lanes
        along = Loop("i", "count0", step, tuple(map(access, range(0, step, self.lanes))))
        return (Loop("k", "count2", 1, (Loop("j", "count1", 1, (along,)),)),)

    def tile_function(self, without: Collection[str] = ()) -> TileFunction:
        """Leave passes out only to measure."""
        accepts: dict[str, int | str] = {
            "unit_bytes": self.element_bytes,
            "pattern": "TM_FROM_ALONG_0" if self.scatters else "TM_TO_ALONG_0",
            "least_counts": f"{{{self.unroll * self.lanes}}}",
        }
        body = _render(self, optimize(self.program(), without))
        return TileFunction(self.name, self.vectors.family, tuple(body), accepts)


def strided_kernels(vectors: Vectors) -> Iterator[StridedKernel]:
    """NEON loads and stores single lanes. On x86, the portable kernels serve."""
    if vectors.family in ("neon", "portable"):
        for size, scatters, unroll in itertools.product(ELEMENT_BYTES, (False, True), _UNROLLS):
            yield StridedKernel(vectors, size, scatters, unroll)


def _render(kernel: StridedKernel, program: Program) -> list[str]:
    lines = []
    for statement in program:
        match statement:
            case Loop(name, stop, step, body):
                lines += loop(name, stop, step, _render(kernel, body))
            case Let(name, value) if not value.is_vector:
                lines.append(f"const int64_t {name} = {expression_text(value)};")
            case Let(name, value):
                scalars = ", ".join(_lane(value, lane) for lane in range(kernel.lanes))
                lines.append(f"const int64_t {name}[] = {{{scalars}}};")
            case Access():
                write = _by_scalars if kernel.vectors.family == "portable" else _lane_by_lane
                lines += write(kernel, statement)
    return lines


def _lane_by_lane(kernel: StridedKernel, access: Access) -> list[str]:
    element, base = f"uint{8 * kernel.element_bytes}_t", expression_text(access.base)
    vector = f"tm_u{8 * kernel.element_bytes}x{kernel.lanes}"
    packed = f"TM_AT({vector}, {expression_text(access.packed)})"
    elements = [f"TM_AT({element}, {base} + {_lane(access.offsets, lane)})" for lane in range(kernel.lanes)]
    if not access.scatters:
        return [f"{packed} = ({vector}){{{', '.join(elements)}}};"]
    stores = [f"{target} = value[{lane}];" for lane, target in enumerate(elements)]
    return block("", [f"const {vector} value = {packed};", *stores])


def _by_scalars(kernel: StridedKernel, access: Access) -> list[str]:
    element, lines = f"uint{8 * kernel.element_bytes}_t", []
    for lane in range(kernel.lanes):
        packed = f"TM_AT({element}, {expression_text(access.packed + lane * kernel.element_bytes)})"
        strided = f"TM_AT({element}, {expression_text(access.base)} + {_lane(access.offsets, lane)})"
        lines.append(f"{strided} = {packed};" if access.scatters else f"{packed} = {strided};")
    return lines


def _lane(node: Node, lane: int) -> str:
    """Offsets live in one 64-bit scalar a lane."""
    if node.op is Op.NAME:
        return f"{node.name}[{lane}]"
    if node.op is Op.ADD:
        return " + ".join(_lane(term, lane) for term in node.inputs)
    return expression_text(node.inputs[lane if node.op is Op.LANES else 0])
