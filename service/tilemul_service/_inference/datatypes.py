"""The protocol's names for number types."""

from tilemul._contract.dtypes import DTYPES, DType

DATATYPES: dict[DType, str] = {
    dtype: name.replace("bfloat", "BF").replace("float", "FP").upper() for name, dtype in DTYPES.items()
}
DTYPE_OF: dict[str, DType] = {datatype: dtype for dtype, datatype in DATATYPES.items()}
