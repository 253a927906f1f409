"""The IR as text for people. A scalar's text is also valid C."""

from textwrap import indent

from tilemul_workers._generator.layouts.ir.nodes import Access, Let, Loop, Node, Op, Program, Statement


def expression_text(node: Node) -> str:
    inputs = [expression_text(inner) for inner in node.inputs]
    match node.op:
        case Op.CONSTANT:
            return str(node.number)
        case Op.NAME:
            return node.name
        case Op.ADD:
            return " + ".join(inputs)
        case Op.MULTIPLY:
            pairs = zip(node.inputs, inputs, strict=True)
            return "*".join(f"({text})" if inner.op is Op.ADD else text for inner, text in pairs)
        case Op.LANES:
            return f"[{', '.join(inputs)}]"
        case Op.BROADCAST:
            return f"bcast({inputs[0]})"


def program_text(program: Program) -> str:
    return "\n".join(map(_statement_text, program))


def _statement_text(statement: Statement) -> str:
    match statement:
        case Let(name, value):
            return f"{name} = {expression_text(value)}"
        case Access(scatters, packed, base, offsets):
            vector = f"vector({expression_text(packed)})"
            elements = f"elements({expression_text(base)}, {expression_text(offsets)})"
            return f"scatter {vector} -> {elements}" if scatters else f"gather {elements} -> {vector}"
        case Loop(name, stop, step, body):
            return f"for {name} in range(0, {stop}, {step}):\n{indent(program_text(body), '    ')}"
