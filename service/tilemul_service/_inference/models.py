"""A stored matrix described as a model. The protocol allows one type for an input, though any is taken."""

from pydantic import BaseModel, Field

from tilemul._contract.dtypes import DTYPES
from tilemul._contract.errors import NotFoundError
from tilemul._contract.names import RESERVED_NAME
from tilemul_service._inference.messages import DATATYPES
from tilemul_workers import Matrices, product_types

MATMUL = RESERVED_NAME
"""The model that takes both operands."""

VERSION = "1"
"""Every model's only version. To pin a matrix's content, use its id as the model's name."""

PLATFORM = "tilemul"
_ANY = -1


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 stands for any size.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    """The metadata in Triton's own form."""

    name: str
    platform: str
    max_batch_size: int = Field(description="Always 0: `dims` holds every dimension.")
    input: list[TensorConfig]
    output: list[TensorConfig]


def check_version(model: str, version: str) -> None:
    if version != VERSION:
        raise NotFoundError(
            f"the model {model[:140]!r} has no version {version[:60]!r}; use {VERSION}, or leave it out"
        )


def describe(matrices: Matrices, model: str) -> ModelMetadata:
    if model == MATMUL:
        dtype, shapes, result = DTYPES["float32"], {"A": [_ANY, _ANY], "B": [_ANY, _ANY]}, [_ANY, _ANY]
    else:
        matrix = matrices.describe(model)
        stack, (depth, *columns) = matrix.shape[:-2], matrix.shape[-2:]
        dtype, shapes, result = DTYPES[matrix.dtype], {"A": [_ANY, depth]}, [*stack, _ANY, *columns]
    _, result_dtype = product_types(dtype, dtype)
    return ModelMetadata(
        name=model,
        versions=[VERSION],
        platform=PLATFORM,
        inputs=[
            TensorMetadata(name=name, datatype=DATATYPES[dtype], shape=shape)
            for name, shape in shapes.items()
        ],
        outputs=[TensorMetadata(name="C", datatype=DATATYPES[result_dtype], shape=result)],
    )


def config_of(model: ModelMetadata) -> ModelConfig:
    inputs, outputs = (
        [TensorConfig(name=each.name, data_type=f"TYPE_{each.datatype}", dims=each.shape) for each in tensors]
        for tensors in (model.inputs, model.outputs)
    )
    return ModelConfig(
        name=model.name, platform=model.platform, max_batch_size=0, input=inputs, output=outputs
    )
