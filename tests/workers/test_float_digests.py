"""Float results keep their bits from release to release, and from one kernel family to another."""

import pytest

from tests.workers.tiles import kernels, name_of
from tools.float_digests import digest, promises_same_bits

RELEASED = {
    "f32_s8": "b2f2fc08203bb245",
    "f32_bf16": "7b800fcc5297ea4e",
    "f32_f16": "42d22d03e1b31a13",
    "f32": "475f84ea06d14a97",
    "f64_s8": "16774dc87b3fef7b",
    "f64_bf16": "459333b6e7446cc4",
    "f64_f16": "f3b0c42ba8284122",
    "f64_f32": "1a61ccf8703fde19",
    "f64": "ef9e6f726b3839fc",
    "sparse_f32": "5df3a529f1262788",
    "sparse_f64": "3035ea08c57c3a2f",
    "sparse_vector_f32": "9aee39305124b5c3",
    "sparse_vector_f64": "8035aa101cd79408",
}


@pytest.mark.parametrize("kernel", list(filter(promises_same_bits, kernels(*RELEASED))), ids=name_of)
def test_a_kernel_gives_the_released_bits(kernel):
    assert digest(kernel) == RELEASED[kernel.scheme.name]
