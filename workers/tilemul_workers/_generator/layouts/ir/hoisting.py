"""Computes before a loop whatever does not change inside it, innermost loops first."""

from collections.abc import Iterator
from dataclasses import replace

from tilemul_workers._generator.layouts.ir.nodes import (
    Let,
    Loop,
    Node,
    Op,
    Program,
    Statement,
    add,
    fresh_names,
    map_expressions,
    variable,
)


def hoist(program: Program) -> Program:
    return _hoist_all(program, fresh_names(program))


def _hoist_all(body: Program, names: Iterator[str]) -> Program:
    return tuple(
        moved
        for statement in body
        for moved in (_hoist_from(statement, names) if isinstance(statement, Loop) else [statement])
    )


def _hoist_from(loop: Loop, names: Iterator[str]) -> Program:
    changing = {loop.name}
    named: dict[Node, Node] = {}
    before: list[Statement] = []
    inside: list[Statement] = []

    def lift(node: Node) -> Node:
        if not node.inputs:
            return node
        if not node.names() & changing:
            if node not in named:
                named[node] = variable(next(names), is_vector=node.is_vector)
                before.append(Let(named[node].name, node))
            return named[node]
        if node.op is Op.ADD:  # a + i + b = (a + b) + i
            steady = [term for term in node.inputs if not term.names() & changing]
            return add([lift(add(steady)), *(lift(term) for term in node.inputs if term not in steady)])
        return node.map_inputs(lift)

    for statement in _hoist_all(loop.body, names):
        if isinstance(statement, Loop):
            inside.append(statement)
        elif isinstance(statement, Let) and not statement.value.names() & changing:
            before.append(statement)
        else:
            inside.append(map_expressions(statement, lift))
            if isinstance(statement, Let):
                changing.add(statement.name)
    return (*before, replace(loop, body=tuple(inside)))
