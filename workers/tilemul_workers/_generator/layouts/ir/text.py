"""An expression as text. A scalar's text is also valid C."""

from tilemul_workers._generator.layouts.ir.nodes import Node, Op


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
