"""Chooses the outputs that a request asks for, and lays out the reply: JSON, then the binary tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.json_arrays import MEDIA_TYPE, dumps
from tilemul._contract.raw import Body
from tilemul._contract.wire.json_writer import list_pieces
from tilemul_service._inference.messages import DATATYPES, InferenceRequest, WantedOutput
from tilemul_service._inference.request import BINARY_OUTPUT
from tilemul_workers import Product

BINARY_MEDIA_TYPE = "application/octet-stream"
_JSON_BYTES_A_NUMBER = 16  # about what a float takes


@dataclass(frozen=True)
class Choice:
    """An output that the reply is to hold, and its form."""

    name: str  # in the protocol
    key: str  # among the product's outputs
    is_binary: bool
    json_numbers: int


def choose_outputs(request: InferenceRequest, product: Product, max_json_bytes: int) -> list[Choice]:
    if product.options.out is not None:
        raise InvalidRequestError("this protocol takes no `out`; send such a product to /v1/jobs")
    keys = {"C" if key == "result" else key: key for key in product.outputs}
    by_default = [] if product.options.store_as else [WantedOutput(name=name) for name in keys]
    if product.output_kind.sparse and (request.outputs or by_default):
        raise InvalidRequestError(
            "this protocol carries only dense tensors, and the result is sparse; add top_k, or use store_as"
        )
    all_binary = (request.parameters or {}).get(BINARY_OUTPUT, False)
    chosen: dict[str, Choice] = {}
    for wanted in request.outputs or by_default:
        name, wish = wanted.name, wanted.parameters.binary_data if wanted.parameters else None
        if name not in keys:
            raise InvalidRequestError(
                f"there is no output {name[:60]!r}; a product gives C, or with top_k, values and indices"
            )
        if name in chosen:
            raise InvalidRequestError(f"the output {name} is asked for twice")
        is_binary = all_binary if wish is None else wish
        numbers = 0 if is_binary else math.prod(product.outputs[keys[name]].shape)
        if numbers > (most := max_json_bytes // _JSON_BYTES_A_NUMBER):
            raise TooLargeError(
                f"{name} has {numbers:,} numbers, and this server's limit for JSON is {most:,}; "
                f"set the parameter {BINARY_OUTPUT}"
            )
        chosen[name] = Choice(name, keys[name], is_binary, numbers)
    return list(chosen.values())


def encode_reply(members: Mapping[str, object], chosen: Sequence[Choice], arrays: Mapping[str, Any]) -> Body:
    """Encodes the chosen outputs, beside the reply's other `members`."""
    outputs = b",".join(b"".join(_output(choice, arrays[choice.key])) for choice in chosen)
    binary = tuple(arrays[choice.key] for choice in chosen if choice.is_binary)
    text = b'%b,"outputs":[%b]}' % (dumps(members)[:-1], outputs)
    return Body(BINARY_MEDIA_TYPE if binary else MEDIA_TYPE, text, binary)


def _output(choice: Choice, array: Array) -> Iterator[bytes]:
    members = {"name": choice.name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
    if choice.is_binary:
        yield dumps(members | {"parameters": {"binary_data_size": array.nbytes}})
        return
    yield dumps(members)[:-1] + b',"data":'
    yield from list_pieces(array.reshape(-1))
    yield b"}"
