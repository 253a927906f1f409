"""Rewrites each vector that is built from one expression a lane as

    broadcast(terms that all lanes share) + vector(the other terms) + vector(constants)

It saves nothing alone. It makes the index vectors of an unrolled loop equal but for their broadcasts, which
lets the later passes keep one. The idea is that of oneDNN's GPU kernel generator.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from tilemul_workers._generator.layouts.ir.nodes import (
    Node,
    Op,
    Program,
    add,
    broadcast,
    constant,
    lanes,
    map_expressions,
    multiply,
    operands,
    variable,
)

Term = tuple[str, ...]
"""A product of variables, sorted. The empty product is 1, so its copies are the constant."""


def split_lanes(program: Program) -> Program:
    constant_vectors: list[list[int]] = []

    def rewrite(node: Node) -> Node:
        if node.op is Op.LANES:
            return _split(node.inputs, constant_vectors)
        if node.op is Op.ADD and node.is_vector:
            return _merge_broadcasts(add(map(rewrite, node.inputs)))
        return node

    return tuple(map_expressions(statement, rewrite) for statement in program)


def _split(scalars: Sequence[Node], constant_vectors: list[list[int]]) -> Node:
    sums = [_flatten(scalar) for scalar in scalars]
    constants, shift = _reuse([terms.pop((), 0) for terms in sums], constant_vectors)
    shared = Counter({term: _shared_copies([terms[term] for terms in sums]) for term in sums[0]})
    for terms in sums:
        terms.subtract(shared)
    shared[()] = shift
    parts = [broadcast(_rebuild(shared)), lanes(map(_rebuild, sums)), lanes(map(constant, constants))]
    return add([part for part in parts if set(part.inputs) != {constant(0)}] or parts[:1])


def _flatten(node: Node) -> Counter[Term]:
    """A scalar as a multiset of terms, in which `c * t` counts as c copies of t."""
    if node.op is Op.CONSTANT:
        return Counter({(): node.number})
    if node.op is Op.NAME:
        return Counter({(node.name,): 1})
    total: Counter[Term] = Counter()
    if node.op is Op.ADD:
        for term in node.inputs:
            total.update(_flatten(term))
        return total
    # (a + b) * c = a*c + b*c
    left, right = _flatten(node.inputs[0]), _flatten(multiply(node.inputs[1:]))
    for a, b in product(left, right):
        total[tuple(sorted(a + b))] += left[a] * right[b]
    return total


def _rebuild(terms: Counter[Term]) -> Node:
    order = sorted(terms, key=lambda term: (not term, term))
    return add(multiply([constant(terms[term]), *map(variable, term)]) for term in order if terms[term])


def _shared_copies(copies: list[int]) -> int:
    """Multiset intersection. A negative count is copies of -t, which has nothing in common with t."""
    return min(copies, key=abs) if min(copies) > 0 or max(copies) < 0 else 0


def _reuse(constants: list[int], earlier: list[list[int]]) -> tuple[list[int], int]:
    """K + [d, d, ...] = K + broadcast(d), for an earlier K or for zero. A new vector joins `earlier`."""
    for known in [[0] * len(constants), *earlier]:
        shift = constants[0] - known[0]
        if constants == [number + shift for number in known]:
            return known, shift
    earlier.append(constants)
    return constants, 0


def _merge_broadcasts(total: Node) -> Node:
    """broadcast(a) + broadcast(b) = broadcast(a + b)"""
    parts = operands(Op.ADD, total)
    scalars = [part.inputs[0] for part in parts if part.op is Op.BROADCAST]
    others = [part for part in parts if part.op is not Op.BROADCAST]
    return add([broadcast(_rebuild(_flatten(add(scalars)))), *others]) if scalars else total
