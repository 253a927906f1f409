"""Moves the part of an access's offsets that is the same in every lane into its base pointer."""

from dataclasses import replace

from tilemul_workers._generator.layouts.ir.nodes import (
    Access,
    Loop,
    Op,
    Program,
    Statement,
    add,
    broadcast,
    constant,
    operands,
)


def fold_bases(program: Program) -> Program:
    return tuple(map(_fold, program))


def _fold(statement: Statement) -> Statement:
    """base[broadcast(s) + v] = (base + s)[v]"""
    if isinstance(statement, Loop):
        return replace(statement, body=fold_bases(statement.body))
    if not isinstance(statement, Access):
        return statement
    parts = operands(Op.ADD, statement.offsets)
    scalars = [part.inputs[0] for part in parts if part.op is Op.BROADCAST]
    vectors = [part for part in parts if part.op is not Op.BROADCAST] or [broadcast(constant(0))]
    return replace(statement, base=add([statement.base, *scalars]), offsets=add(vectors))
