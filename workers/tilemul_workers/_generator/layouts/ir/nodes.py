"""Integer expressions, and the loops of memory accesses that use them.

Expressions are pure and compare by structure, so a pass may share or move any of them. Only an `Access`
touches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import count


class Op(Enum):
    CONSTANT = auto()
    NAME = auto()
    ADD = auto()  # of scalars, or lane by lane of vectors
    MULTIPLY = auto()  # of scalars
    LANES = auto()  # a vector from one scalar a lane
    BROADCAST = auto()  # a vector with one scalar in every lane


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[Node, ...] = ()
    number: int = 0
    name: str = ""
    is_vector: bool = False

    def __add__(self, other: Node | int) -> Node:
        return add([self, constant(other) if isinstance(other, int) else other])

    def __mul__(self, other: Node | int) -> Node:
        return multiply([self, constant(other) if isinstance(other, int) else other])

    def map_inputs(self, change: Callable[[Node], Node]) -> Node:
        return replace(self, inputs=tuple(map(change, self.inputs)))

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs:
            yield from node.walk()

    def names(self) -> set[str]:
        return {node.name for node in self.walk() if node.op is Op.NAME}


def constant(number: int) -> Node:
    return Node(Op.CONSTANT, number=number)


def variable(name: str, *, is_vector: bool = False) -> Node:
    return Node(Op.NAME, name=name, is_vector=is_vector)


def lanes(scalars: Iterable[Node]) -> Node:
    return Node(Op.LANES, tuple(scalars), is_vector=True)


def broadcast(scalar: Node) -> Node:
    return Node(Op.BROADCAST, (scalar,), is_vector=True)


def add(terms: Iterable[Node]) -> Node:
    return _associative(Op.ADD, terms, identity=constant(0))


def multiply(factors: Iterable[Node]) -> Node:
    return _associative(Op.MULTIPLY, factors, identity=constant(1))


def operands(op: Op, node: Node) -> tuple[Node, ...]:
    """The terms of a sum or the factors of a product. Any other node is its own only one."""
    return node.inputs if node.op is op else (node,)


def _associative(op: Op, nodes: Iterable[Node], identity: Node) -> Node:
    inputs = tuple(part for node in nodes for part in operands(op, node) if part != identity)
    if len(inputs) < 2:
        return inputs[0] if inputs else identity
    return Node(op, inputs, is_vector=inputs[0].is_vector)


@dataclass(frozen=True)
class Let:
    name: str
    value: Node


@dataclass(frozen=True)
class Access:
    """Gathers the elements at `base + offsets` into the vector at `packed`, or scatters them back."""

    scatters: bool
    packed: Node
    base: Node
    offsets: Node


@dataclass(frozen=True)
class Loop:
    """Counts from 0 by `step`. A last step that would pass `stop` moves back to end there."""

    name: str
    stop: str
    step: int
    body: Program


Statement = Let | Access | Loop
Program = tuple[Statement, ...]


def statements(program: Program) -> Iterator[Statement]:
    for statement in program:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def expressions(statement: Statement) -> tuple[Node, ...]:
    """Those of the statement itself, and not of a loop's body."""
    if isinstance(statement, Access):
        return statement.packed, statement.base, statement.offsets
    return (statement.value,) if isinstance(statement, Let) else ()


def map_expressions(statement: Statement, change: Callable[[Node], Node]) -> Statement:
    """Changes a statement's expressions in program order, those of a loop's body included."""
    match statement:
        case Let(name, value):
            return Let(name, change(value))
        case Access(scatters, packed, base, offsets):
            return Access(scatters, change(packed), change(base), change(offsets))
        case Loop():
            return replace(statement, body=tuple(map_expressions(inner, change) for inner in statement.body))


def fresh_names(program: Program) -> Iterator[str]:
    taken = {statement.name for statement in statements(program) if isinstance(statement, Let)}
    return (name for name in map("t{}".format, count()) if name not in taken)
