"""The JSON part of an inference request and of its reply."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, WrapValidator

from tilemul._contract.dtypes import DTYPES, DType
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.long_json import LongList
from tilemul._contract.options import Options

# The protocol's names for number types.
DATATYPES: dict[DType, str] = {
    dtype: name.replace("bfloat", "BF").replace("float", "FP").upper() for name, dtype in DTYPES.items()
}
DTYPE_OF: dict[str, DType] = {datatype: dtype for dtype, datatype in DATATYPES.items()}

_UNSUPPORTED = {
    "shared_memory_region": "shared memory is not supported; let the tensor travel in the body",
    "classification": "classification is not supported; use the request parameter top_k",
}
_OR_LONG_LIST = WrapValidator(
    lambda value, validate: value if isinstance(value, LongList) else validate(value)
)


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, protected_namespaces=())


class _TensorParameters(_Message):
    """A client may attach any parameter to a tensor. Those that mean nothing here are ignored."""

    model_config = ConfigDict(extra="allow")

    @pydantic.model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name in _UNSUPPORTED.keys() & (self.model_extra or {}):
            raise ValueError(_UNSUPPORTED[name])
        for name in Options.model_fields.keys() & (self.model_extra or {}):
            raise ValueError(f"{name} is an option of the product, so put it in the request's own parameters")
        return self


class InputParameters(_TensorParameters):
    binary_data_size: int | None = Field(None, ge=0, description="Its bytes follow the JSON, for `data`.")


class InferenceInput(_Message):
    name: str = Field(description="`A`; `B` for the model `matmul`; or a vector option such as `bias`.")
    datatype: str = Field(json_schema_extra={"enum": list(DTYPE_OF)})
    shape: list[int]
    data: Annotated[list[Any] | None, _OR_LONG_LIST] = Field(None, description="Row-major, flat or nested.")
    parameters: InputParameters | None = None


class OutputParameters(_TensorParameters):
    binary_data: bool | None = Field(None, description="Overrides the request's `binary_data_output`.")


class WantedOutput(_Message):
    name: str = Field(description="`C`, or with `top_k`, `values` or `indices`.")
    parameters: OutputParameters | None = None


class InferenceRequest(_Message):
    id: str | None = Field(None, max_length=4096, description="Comes back in the reply.")
    model_name: str | None = Field(None, description="Ignored: the path names the model.")
    model_version: str | None = Field(None, description="Ignored.")
    parameters: dict[str, Any] | None = Field(None, description="The product's options.")
    inputs: list[InferenceInput]
    outputs: list[WantedOutput] | None = Field(None, description="Without it, all of them.")


class InferenceOutput(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = Field(None, description="Row-major and flat.")
    parameters: InputParameters | None = None


class InferenceReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str] = Field(description="`matrix_id` of the model; `stored_id` with `store_as`.")
    outputs: list[InferenceOutput]


def parse_request(value: Any) -> InferenceRequest:
    try:
        return InferenceRequest.model_validate(value)
    except pydantic.ValidationError as error:
        faults = error.errors(include_input=False)
    for fault in faults:
        if fault["type"] == "value_error":
            raise InvalidRequestError(str(fault["ctx"]["error"]))
    first = faults[0]
    place = ".".join(map(str, first["loc"]))[:100] or "JSON"
    reasons = {"extra_forbidden": "it is unknown", "model_type": "it must be an object"}
    raise InvalidRequestError(f"the request's {place}: {reasons.get(first['type'], first['msg'])}")
