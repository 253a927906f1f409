"""Names each expression that one loop body computes more than once, just before its first use."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilemul_workers._generator.layouts.ir.nodes import (
    Let,
    Loop,
    Node,
    Program,
    Statement,
    expressions,
    fresh_names,
    map_expressions,
    variable,
)


def eliminate_common_subexpressions(program: Program) -> Program:
    return _eliminate(program, fresh_names(program))


def _eliminate(body: Program, names: Iterator[str]) -> Program:
    uses = _count_uses(body)
    named: dict[Node, Node] = {}
    result: list[Statement] = []

    def share(node: Node) -> Node:
        if not node.inputs or uses[node] == 1:
            return node.map_inputs(share)
        if node not in named:
            value = node.map_inputs(share)
            named[node] = variable(next(names), is_vector=node.is_vector)
            result.append(Let(named[node].name, value))
        return named[node]

    for statement in body:
        if isinstance(statement, Loop):
            result.append(replace(statement, body=_eliminate(statement.body, names)))
        else:
            result.append(map_expressions(statement, share))
    return tuple(result)


def _count_uses(body: Program) -> Counter[Node]:
    """The inputs of a repeated expression count once, since it will be computed once."""
    uses: Counter[Node] = Counter()
    pending = [node for statement in body for node in expressions(statement)]
    while pending:
        node = pending.pop()
        uses[node] += 1
        if uses[node] == 1:
            pending.extend(node.inputs)
    return uses
