"""The arithmetic that differs between kernels: one multiply-accumulate, and how a packed type widens into it.

Loads, stores, sums and shifts are written with the compiler's vector types, which every family shares.
Only what C cannot say takes an intrinsic. The C types `f32v`, `f64v`, `i32v` and so on are one register each.
"""

from dataclasses import dataclass, replace

from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import PANELS


@dataclass(frozen=True)
class Instruction:
    """A step multiplies one broadcast unit of the narrow side by a vector of units of the wide side."""

    unit: str  # its C type
    vector: str
    depth: int  # how much depth a unit covers
    wide: str  # the packed type that it reads as it is
    prepare: str
    formulas: dict[str, str]  # by family

    @property
    def unit_bytes(self) -> int:
        return 8 if self.unit in ("double", "int64_t") else 4


def on_x86(formula: str) -> dict[str, str]:
    return {
        "avx512": formula.replace("MM", "_mm512").replace("__m", "__m512"),
        "avx2": formula.replace("MM", "_mm256").replace("__m", "__m256"),
    }


def _by_lane(vector: str, formula: str) -> str:
    """A loop over lanes, for the compiler to vectorize as it can."""
    lanes = f"sizeof({vector}) / sizeof({{sum}}[0])"
    return f"({{{{ {vector} t = {{sum}}; for (size_t i = 0; i < {lanes}; i++) t[i] = {formula}; t; }}}})"


_PLAIN_QUAD = "{sum} + " + " + ".join(
    f"({{a}} >> {8 * byte} & 255) * ((i32v)((u32v){{b}} << {24 - 8 * byte}) >> 24)" for byte in range(4)
)

INSTRUCTIONS = {
    "f32": Instruction("float", "f32v", 1, "float32", "prepare_floats", {
        **on_x86("(f32v)MM_fmadd_ps((__m){a}, (__m){b}, (__m){sum})"),
        "neon": "(f32v)vfmaq_f32((float32x4_t){sum}, (float32x4_t){b}, (float32x4_t){a})",
        "portable": _by_lane("f32v", "__builtin_fmaf({a}[i], {b}[i], t[i])"),
    }),
    "f64": Instruction("double", "f64v", 1, "float64", "prepare_doubles", {
        **on_x86("(f64v)MM_fmadd_pd((__md){a}, (__md){b}, (__md){sum})"),
        "neon": "(f64v)vfmaq_f64((float64x2_t){sum}, (float64x2_t){b}, (float64x2_t){a})",
        "portable": _by_lane("f64v", "__builtin_fma({a}[i], {b}[i], t[i])"),
    }),
    "bf16_pairs": Instruction("int32_t", "f32v", 2, "bfloat16", "prepare_unchanged", {
        "avx512": "(f32v)_mm512_dpbf16_ps((__m512){sum}, (__m512bh){a}, (__m512bh){b})",
    }),
    "u8_quads": Instruction("int32_t", "i32v", 4, "int8", "prepare_unchanged", {
        "avx512": "(i32v)_mm512_dpbusd_epi32((__m512i){sum}, (__m512i){a}, (__m512i){b})",
        "avx2": "(i32v)_mm256_dpbusd_avx_epi32((__m256i){sum}, (__m256i){a}, (__m256i){b})",
    }),
    "byte_windows": Instruction("int32_t", "i32v", 4, "uint8", "prepare_unchanged", {}),  # see windows.py
    "s16_pairs": Instruction("int32_t", "i32v", 2, "int16", "prepare_byte_pairs", on_x86(
        "{sum} + (i32v)MM_madd_epi16((__mi){a}, (__mi){b})"
    )),
    "u8_pairs": Instruction("int32_t", "i32v", 4, "int8", "prepare_unchanged", on_x86(  # see excess.inc
        "{sum} + (i32v)MM_madd_epi16(MM_maddubs_epi16((__mi){a}, (__mi){b}), MM_set1_epi16(1))"
    )),
    "s8_quads": Instruction("int32_t", "i32v", 4, "int8", "prepare_signed_bytes", {
        "neon": "(i32v)vdotq_s32((int32x4_t){sum}, (int8x16_t){b}, (int8x16_t){a})",
    }),
    "plain_quads": Instruction("int32_t", "i32v", 4, "int8", "prepare_unchanged", {
        "neon": _PLAIN_QUAD, "portable": _PLAIN_QUAD,
    }),
}  # fmt: skip


def _of_differences(plain: Instruction) -> Instruction:
    """The same multiply-add, with the difference of its two factors in the place of each."""
    start = "({{ " + plain.vector + " d = {a} - {b}; "
    formulas = {
        family: start + formula.replace("{a}", "d").replace("{b}", "d") + "; }})"
        for family, formula in plain.formulas.items()
    }
    return replace(plain, formulas=formulas)


INSTRUCTIONS |= {f"{name}_differences": _of_differences(INSTRUCTIONS[name]) for name in ("f32", "f64")}

# From the address of as many float16 values as a vector of sums has lanes, to that many float32 values.
_FLOAT16_LOADS = {
    ("avx512", "f32v"): "(f32v)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)({at})))",
    ("avx512", "f64v"): "(f32h)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)({at})))",
    ("avx2", "f32v"): "(f32v)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)({at})))",
    ("avx2", "f64v"): "(f32h)_mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)({at})))",
    ("neon", "f32v"): "(f32v)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)({at}))))",
}
_FLOAT16_BY_LANE = (
    "({{ f32{size} t; for (size_t i = 0; i < sizeof t / 4; i++) "
    "t[i] = tm_from_float16(((const uint16_t *)({at}))[i]); t; }})"
)

# A byte plus 128 becomes the last bits of the float 2**23. AVX-512 does that in one instruction, where a sign
# extension and a conversion take two. Subtracting is exact, and takes the zero point along.
_BYTE_AS_FLOAT = "(f32v)((({words} >> {shift}) & 255) ^ 0x4b000080) - ({zero} + (0x1p23f + 128))"


def float16_load(family: str, vector: str, at: str) -> str:
    """As many float16 values as this type of vector has lanes, as float32."""
    load = _FLOAT16_LOADS.get((family, vector), _FLOAT16_BY_LANE)
    return load.format(at=at, size="h" if vector == "f64v" else "v")


def widenings(kernel: Kernel, at: str, zero: str) -> list[str]:
    """The vectors of units that one packed step at this address gives, in order of depth."""
    instruction, wide = INSTRUCTIONS[kernel.instruction], kernel.scheme.wide
    size = "h" if instruction.vector == "f64v" else "v"  # 32-bit words fill half a register of doubles
    words = f"*(const u32{size} *)({at})"
    if wide == instruction.wide:
        return [f"*(const {'i32v' if instruction.unit == 'int32_t' else instruction.vector} *)({at})"]
    if instruction.wide == "uint8":
        return [f"(i32v)({words} ^ 0x80808080)"]
    if instruction.wide == "int16":
        return [f"(i32v)((i16v)(*(const u16v *)({at}) << 8) >> 8)", f"(i32v)(*(const i16v *)({at}) >> 8)"]
    if wide == "int8" and (kernel.target.family, instruction.vector) == ("avx512", "f32v"):
        return [_BYTE_AS_FLOAT.format(words=words, shift=8 * byte, zero=zero) for byte in range(4)]
    if wide == "int8":
        values = [f"(i32{size})({words} << {24 - 8 * byte}) >> 24" for byte in range(PANELS[wide].step_depth)]
        return [f"__builtin_convertvector({value}, {instruction.vector}) - {zero}" for value in values]
    if wide == "bfloat16":
        values = [f"(f32{size})({words} << 16)", f"(f32{size})({words} & 0xffff0000)"]
    elif wide == "float16":
        values = [float16_load(kernel.target.family, instruction.vector, at)]
    else:
        values = [f"(f32h){words}"]
    return [f"__builtin_convertvector({value}, {instruction.vector})" for value in values]


def multiply_add(kernel: Kernel, total: str, a: str, b: str) -> str:
    formula = INSTRUCTIONS[kernel.instruction].formulas[kernel.target.family]
    return f"{total} = {formula.format(sum=total, a=a, b=b)};"
