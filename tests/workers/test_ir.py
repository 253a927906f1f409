import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from tilemul_workers._generator.layouts.gathers import strided_kernels
from tilemul_workers._generator.layouts.ir.lane_splitting import split_lanes
from tilemul_workers._generator.layouts.ir.nodes import (
    Access,
    Let,
    Loop,
    Op,
    add,
    broadcast,
    constant,
    lanes,
    multiply,
    statements,
    variable,
)
from tilemul_workers._generator.layouts.ir.passes import PASSES, index_vectors, optimize, stages
from tilemul_workers._generator.layouts.ir.text import expression_text
from tilemul_workers._generator.layouts.table import tile_functions
from tilemul_workers._generator.layouts.vectors import vectors_of

b, x, y, z, w, i, j, stride = map(variable, ["b", "x", "y", "z", "w", "i", "j", "stride"])
K = [0, 8, 16, 24]
KERNELS = {
    kernel.name: kernel
    for vectors in [*vectors_of("x86_64"), *vectors_of("aarch64")]
    for kernel in strided_kernels(vectors)
}


def value(node, scope, lane=None):
    match node.op:
        case Op.CONSTANT:
            return node.number
        case Op.NAME:
            return scope[node.name][lane] if node.is_vector else scope[node.name]
        case Op.LANES:
            return value(node.inputs[lane], scope)
        case Op.BROADCAST:
            return value(node.inputs[0], scope)
    return (sum if node.op is Op.ADD else math.prod)(value(inner, scope, lane) for inner in node.inputs)


def addresses(program, outer_scope, width=4):
    """What a program does: the vector's address and each lane's, for every access in order."""
    scope = dict(outer_scope)
    for statement in program:
        match statement:
            case Let(name, node):
                assert name not in scope
                values = [value(node, scope, lane) for lane in range(width)]
                scope[name] = values if node.is_vector else values[0]
            case Access(scatters, packed, base, offsets):
                elements = [value(base, scope) + value(offsets, scope, lane) for lane in range(width)]
                yield scatters, value(packed, scope), elements
            case Loop(name, stop, step, body):
                for start in range(0, scope[stop], step):
                    yield from addresses(body, scope | {name: min(start, scope[stop] - step)}, width)


def split(*vectors):
    program = split_lanes(tuple(Let(f"v{index}", vector) for index, vector in enumerate(vectors)))
    return [expression_text(statement.value) for statement in program]


def test_constant_vectors_are_reused_at_any_shift():
    assert split(
        lanes(b + k for k in K),
        lanes(b + (k + 1) for k in K),
        lanes(name + (k + 1) for name, k in zip([x, y, z, w], K, strict=True)),
    ) == [
        "bcast(b) + [0, 8, 16, 24]",
        "bcast(b + 1) + [0, 8, 16, 24]",
        "bcast(1) + [x, y, z, w] + [0, 8, 16, 24]",
    ]


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        (
            lanes((i + lane) * stride + j for lane in range(4, 8)),
            "bcast(i*stride + j + 4*stride) + [0, stride, 2*stride, 3*stride]",
        ),
        (lanes([x + x + y, x * 3, x + 1 + x + 2, y + x * 2]), "bcast(2*x) + [y, x, 0, y] + [0, 0, 3, 0]"),
        (lanes(x * count for count in (-2, -3, -2, -5)), "bcast(-2*x) + [0, -1*x, 0, -3*x]"),
        (lanes(x * count for count in (-1, 1, 2, 3)), "[-1*x, x, 2*x, 3*x]"),
        (lanes([x * y + 3, y * x + 3] * 2), "bcast(x*y + 3)"),
        (lanes([x + x * -1] * 4), "bcast(0)"),
        (broadcast(x) + lanes(b + k for k in K) + broadcast(x), "bcast(b + 2*x) + [0, 8, 16, 24]"),
    ],
    ids=["run-time stride", "multisets", "negative", "mixed signs", "equal lanes", "zero", "broadcasts"],
)
def test_what_lanes_share(vector, expected):
    assert split(vector) == [expected]


def scalars(names):
    leaves = st.sampled_from(names).map(variable) | st.integers(-9, 9).map(constant)

    def combine(inner):
        parts = st.lists(inner, min_size=2, max_size=3)
        return parts.map(add) | parts.map(multiply)

    return st.recursive(leaves, combine, max_leaves=5)


@st.composite
def bodies(draw, names=("x", "y"), loops=("i", "j")):
    """Built from a few scalars, so that lanes and statements have something in common."""
    scalar = st.sampled_from(draw(st.lists(scalars(names), min_size=2, max_size=3)))
    body = []
    for _ in range(draw(st.integers(1, 3))):
        shared, step, first = draw(scalar), draw(scalar), draw(st.integers(-4, 4))
        own = draw(st.lists(scalar, min_size=4, max_size=4) | st.just([constant(0)] * 4))
        offsets = lanes(shared + step * (first + lane) + own[lane] + (first + K[lane]) for lane in range(4))
        offsets = add([offsets, *map(broadcast, draw(st.lists(scalar, max_size=2)))])
        body.append(Access(draw(st.booleans()), draw(scalar), draw(scalar), offsets))
    if loops:
        inner = draw(bodies((*names, loops[0]), loops[1:]))
        body.insert(draw(st.integers(0, len(body))), Loop(loops[0], "n", draw(st.integers(1, 2)), inner))
    return tuple(body)


@settings(max_examples=50)
@given(bodies(), st.integers(-(2**40), 2**40), st.integers(-99, 99), st.permutations(list(PASSES.values())))
def test_each_pass_keeps_every_lane_in_any_order(program, x_value, y_value, shuffled):
    scope = {"x": x_value, "y": y_value, "n": 3}
    expected = list(addresses(program, scope))
    for title, stage in stages(program):
        assert list(addresses(stage, scope)) == expected, title
    for run in shuffled:
        program = run(program)
        assert list(addresses(program, scope)) == expected, run.__name__


def test_shipped_kernels_keep_their_addresses_and_one_index_vector_outside_all_loops():
    scope = {"to": 10**9, "to0": 13, "to1": 1009, "to2": -70001, "count1": 2, "count2": 2}
    scope |= {"from": 10**12, "from0": -7, "from1": 2003, "from2": 90001}
    for kernel in KERNELS.values():
        scope["count0"] = kernel.unroll * kernel.lanes + 1
        written, shipped = kernel.program(), optimize(kernel.program())
        assert list(addresses(shipped, scope, kernel.lanes)) == list(addresses(written, scope, kernel.lanes))
        assert index_vectors(shipped) == (1, 0)
        assert index_vectors(optimize(written, without=["lane-splitting"])) == (kernel.unroll, kernel.unroll)


def test_dispatch_takes_the_gathers_that_go_lane_by_lane():
    names = {function.name for function in tile_functions("x86_64", ())} & set(KERNELS)
    assert {name.rpartition("_")[2] for name in names} == {"portable"}


def test_an_index_is_lane_times_stride():
    for kernel in KERNELS.values():
        lets = [line for line in statements(optimize(kernel.program())) if isinstance(line, Let)]
        (vector,) = (let.value for let in lets if let.value.is_vector)
        scope = {"to0" if kernel.scatters else "from0": 5}
        assert [value(lane, scope) for lane in vector.inputs] == list(range(0, 5 * kernel.lanes, 5))


def test_the_command_prints_the_ir_after_each_pass():
    command = [
        sys.executable,
        Path(__file__).parents[2] / "tools/layout_stages.py",
        "gather_u32_4x4_portable",
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [line for line in text.splitlines() if line.startswith("==")] == [
        "== as written (index vectors: 4, in loops: 4)",
        "== after lane-splitting (index vectors: 4, in loops: 4)",
        "== after base-folding (index vectors: 4, in loops: 4)",
        "== after common-subexpressions (index vectors: 1, in loops: 1)",
        "== after hoisting (index vectors: 1, in loops: 0)",
        "== C",
    ]
    assert text.count("= TM_AT(uint32_t, ") == 16
