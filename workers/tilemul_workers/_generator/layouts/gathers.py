"""Tile functions for moves that are contiguous along axis 0 on one side only: gathers and scatters.

Each is written in the IR in the plainest way, with one whole offset a lane, and the passes do the rest.
Dispatch takes those that go lane by lane. The ones on AVX-512's instructions, whose indices have only 32
bits, are what `benchmarks/layouts.py` measures them against.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tilemul_workers._generator.layouts.function import ELEMENT_BYTES, TileFunction, block, loop
from tilemul_workers._generator.layouts.ir.nodes import Access, Let, Loop, Node, Op, Program, lanes, variable
from tilemul_workers._generator.layouts.ir.passes import optimize
from tilemul_workers._generator.layouts.ir.text import expression_text
from tilemul_workers._generator.layouts.vectors import Vectors

_UNROLLS = (4, 1)
_PORTABLE_LANES = 4

# (family, element bytes, scatters) to the instruction, which takes {base}, {offsets} and perhaps {value}.
# AVX2's gathers are left out: on an AMD Zen 3 they took twice as long as the portable kernel's plain loads.
_INSTRUCTIONS = {
    ("avx512", 4, False): "_mm512_i32gather_epi32({offsets}, {base}, 1)",
    ("avx512", 8, False): "_mm512_i32gather_epi64({offsets}, {base}, 1)",
    ("avx512", 4, True): "_mm512_i32scatter_epi32({base}, {offsets}, {value}, 1);",
    ("avx512", 8, True): "_mm512_i32scatter_epi64({base}, {offsets}, {value}, 1);",
}


@dataclass(frozen=True)
class StridedKernel:
    vectors: Vectors
    element_bytes: int
    scatters: bool
    unroll: int

    @property
    def lanes(self) -> int:
        return (
            _PORTABLE_LANES if self.vectors.family == "portable" else self.vectors.bytes // self.element_bytes
        )

    @property
    def instruction(self) -> str | None:
        return _INSTRUCTIONS.get((self.vectors.family, self.element_bytes, self.scatters))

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
    """NEON loads and stores single lanes. Where x86 has no instruction, the portable kernel serves."""
    kernels = (
        StridedKernel(vectors, size, scatters, unroll)
        for size in ELEMENT_BYTES
        for scatters in (False, True)
        for unroll in _UNROLLS
    )
    return (kernel for kernel in kernels if kernel.instruction or vectors.family in ("neon", "portable"))


def _render(kernel: StridedKernel, program: Program) -> list[str]:
    lines = []
    for statement in program:
        match statement:
            case Loop(name, stop, step, body):
                lines += loop(name, stop, step, _render(kernel, body))
            case Let(name, value) if not value.is_vector:
                lines.append(f"const int64_t {name} = {expression_text(value)};")
            case Let(name, value) if kernel.instruction:
                lines.append(f"const __m{32 * kernel.lanes}i {name} = {_index_vector(value, kernel.lanes)};")
            case Let(name, value):
                scalars = ", ".join(_lane(value, lane) for lane in range(kernel.lanes))
                lines.append(f"const int64_t {name}[] = {{{scalars}}};")
            case Access() if kernel.instruction:
                lines += _by_instruction(kernel, kernel.instruction, statement)
            case Access():
                lines += (_by_scalars if kernel.vectors.family == "portable" else _lane_by_lane)(
                    kernel, statement
                )
    return lines


def _by_instruction(kernel: StridedKernel, instruction: str, access: Access) -> list[str]:
    packed = expression_text(access.packed)
    call = instruction.format(
        base=f"(void *)({expression_text(access.base)})",
        offsets=_index_vector(access.offsets, kernel.lanes),
        value=kernel.vectors.load.format(packed),
    )
    return [call if access.scatters else kernel.vectors.store.format(packed, call)]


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


def _index_vector(node: Node, count: int) -> str:
    """For an instruction, offsets live in one register of 32-bit lanes."""
    prefix = f"_mm{32 * count}"
    if node.op is Op.NAME:
        return node.name
    if node.op is Op.ADD:
        total, *others = (_index_vector(term, count) for term in node.inputs)
        for term in others:
            total = f"{prefix}_add_epi32({total}, {term})"
        return total
    return f"{prefix}_setr_epi32({', '.join(_lane(node, lane) for lane in range(count))})"


def _lane(node: Node, lane: int) -> str:
    """Without an instruction, offsets live in one 64-bit scalar a lane."""
    if node.op is Op.NAME:
        return f"{node.name}[{lane}]"
    if node.op is Op.ADD:
        return " + ".join(_lane(term, lane) for term in node.inputs)
    return expression_text(node.inputs[lane if node.op is Op.LANES else 0])
