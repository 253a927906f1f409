import pytest

from tilemul_workers._engine.dispatch import Needs, choose, rejections, runs_alike, why_none
from tilemul_workers._engine.kernel_table import KERNELS, unbuilt

HASWELL = frozenset({"avx2", "portable", "numpy"})
ZEN_4 = HASWELL | {"avx512", "avx512_vnni", "avx512_bf16"}
GRAVITON = frozenset({"neon", "neon_dot", "portable", "numpy"})
UNCOMPILED = frozenset({"numpy"})
BYTES = Needs("integer", "uint8", "int8", fits_bytes=True, sum_bits=20)


@pytest.mark.parametrize(
    ("needs", "features", "expected"),
    [
        (Needs("float32", "float32", "float32"), ZEN_4, "avx512_f32"),
        (Needs("float32", "float32", "float32", family="avx2"), ZEN_4, "avx2_f32"),
        (Needs("float32", "float32", "float32"), UNCOMPILED, "numpy_f32"),
        (Needs("float32", "float32", "float32", scan_refusal=None), GRAVITON, "neon_dot_scan"),
        (Needs("float32", "float32", "float32", scan_refusal=None), UNCOMPILED, "numpy_f32"),
        (Needs("float64", "float64", "float32"), HASWELL, "avx2_f64_f32"),
        (Needs("float32", "float32", "uint8"), HASWELL, "avx2_f32_s8"),
        (Needs("float32", "float32", "int16"), HASWELL, "avx2_f32"),
        (Needs("float32", "bfloat16", "bfloat16"), ZEN_4, "avx512_f32_bf16"),
        (Needs("float32", "bfloat16", "bfloat16", fast=True), ZEN_4, "avx512_bf16_bf16"),
        (Needs("float32", "float32", "bfloat16", fast=True), ZEN_4, "avx512_f32_bf16"),
        (BYTES, ZEN_4, "avx512_vnni_u8_s8"),
        (BYTES, HASWELL | {"avx_vnni"}, "avx_vnni_u8_s8"),
        (Needs("integer", "int64", "int64", sum_bits=24), HASWELL, "avx2_f32"),
        (Needs("integer", "int64", "int64", sum_bits=25), HASWELL, "avx2_f64"),
        (Needs("integer", "int64", "int64", sum_bits=54), HASWELL, "avx2_i64"),
        (Needs("integer", "int8", "int8", True, True, 30), HASWELL, "avx2_sparse_f64"),
    ],
)
def test_the_first_kernel_that_accepts_is_chosen(needs, features, expected):
    assert choose(needs, features).name == expected


def test_every_other_kernel_has_its_own_reason():
    rejected = rejections(choose(BYTES, HASWELL), BYTES, HASWELL)
    assert len(rejected) == len(KERNELS) - 1
    assert rejected["avx512_vnni_u8_s8"] == "the CPU lacks avx512_vnni"
    assert rejected["avx2_sparse_f32"] == "neither operand is sparse"
    assert rejected["avx2_f32"] == "it could serve, but avx2_u8_s8 comes first"


def test_a_kernel_that_the_toolchain_left_out_is_passed_over_and_the_reason_says_so():
    features = HASWELL | {unbuilt("avx_vnni")}
    chosen = choose(BYTES, features)
    assert chosen.name == "avx2_u8_s8"
    assert (
        "toolchain that built Tilemul lacks avx_vnni" in rejections(chosen, BYTES, features)["avx_vnni_u8_s8"]
    )


def test_a_forced_family_that_cannot_serve_says_why():
    needs = Needs("float32", "float32", "float32", family="neon")
    assert choose(needs, HASWELL) is None
    assert why_none(needs, HASWELL) == "the CPU lacks neon"
    assert why_none(needs, UNCOMPILED) == "no kernels were compiled"


def test_compiled_nodes_share_a_product_but_not_with_numpy():
    kernel = choose(Needs("float32", "float32", "float32"), ZEN_4)
    assert runs_alike(kernel, None, GRAVITON)
    assert not runs_alike(kernel, None, UNCOMPILED)
    assert not runs_alike(kernel, "avx512", HASWELL)
