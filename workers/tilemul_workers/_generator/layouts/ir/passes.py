"""The passes in their order, and the measure of what they save."""

from collections.abc import Callable, Collection, Iterator

from tilemul_workers._generator.layouts.ir.base_folding import fold_bases
from tilemul_workers._generator.layouts.ir.common_subexpressions import eliminate_common_subexpressions
from tilemul_workers._generator.layouts.ir.hoisting import hoist
from tilemul_workers._generator.layouts.ir.lane_splitting import split_lanes
from tilemul_workers._generator.layouts.ir.nodes import Loop, Op, Program, expressions, statements

PASSES: dict[str, Callable[[Program], Program]] = {
    "lane-splitting": split_lanes,
    "base-folding": fold_bases,
    "common-subexpressions": eliminate_common_subexpressions,
    "hoisting": hoist,
}


def stages(program: Program, without: Collection[str] = ()) -> Iterator[tuple[str, Program]]:
    """The program as written, then after each pass."""
    yield "as written", program
    for name, run in PASSES.items():
        if name not in without:
            program = run(program)
            yield f"after {name}", program


def optimize(program: Program, without: Collection[str] = ()) -> Program:
    return list(stages(program, without))[-1][1]


def index_vectors(program: Program) -> tuple[int, int]:
    """How many vectors the program builds lane by lane: in all, and inside its loops."""

    def count(part: Program) -> int:
        roots = [root for statement in statements(part) for root in expressions(statement)]
        return sum(node.op is Op.LANES for root in roots for node in root.walk())

    return count(program), count(tuple(statement for statement in program if isinstance(statement, Loop)))
