"""How each kernel family spells the few vector operations that tile functions use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

LANE_BYTES = 16
"""Every family shuffles fastest inside lanes of this size."""


@dataclass(frozen=True)
class Vectors:
    family: str
    bytes: int
    type: str
    load: str
    """Of address `{0}`."""
    store: str
    """Of vector `{1}` at address `{0}`."""
    zip: Callable[[int, bool, str, str], str]
    """For an element size, alternates the elements of two vectors' low or high half lanes."""
    load_pieces: Callable[[Sequence[str]], str]
    """A vector from equal pieces, at one address each."""
    store_pieces: Callable[[Sequence[str], str], list[str]]


def _x86(family: str, bits: int, insert: str, extract: str) -> Vectors:
    def zip_lanes(element_bytes: int, high: bool, a: str, b: str) -> str:
        return f"_mm{bits}_unpack{'hi' if high else 'lo'}_epi{8 * element_bytes}({a}, {b})"

    def load_pieces(addresses: Sequence[str]) -> str:
        first, *others = (f"_mm_loadu_si128((const void *)({address}))" for address in addresses)
        vector = f"_mm{bits}_castsi128_si{bits}({first})"
        for lane, piece in enumerate(others, 1):
            vector = f"{insert}({vector}, {piece}, {lane})"
        return vector

    def store_pieces(addresses: Sequence[str], vector: str) -> list[str]:
        return [
            f"_mm_storeu_si128((void *)({address}), {extract}({vector}, {lane}));"
            for lane, address in enumerate(addresses)
        ]

    load = f"_mm{bits}_loadu_si{bits}((const void *)({{0}}))"
    store = f"_mm{bits}_storeu_si{bits}((void *)({{0}}), {{1}});"
    return Vectors(family, bits // 8, f"__m{bits}i", load, store, zip_lanes, load_pieces, store_pieces)


def _neon_zip(element_bytes: int, high: bool, a: str, b: str) -> str:
    bits = 8 * element_bytes
    view = f"(uint{bits}x{LANE_BYTES // element_bytes}_t)"
    return f"(uint8x16_t)vzip{1 + high}q_u{bits}({view}{a}, {view}{b})"


def _portable_zip(element_bytes: int, high: bool, a: str, b: str) -> str:
    count = LANE_BYTES // element_bytes
    picks = [high * count // 2 + lane // 2 + lane % 2 * count for lane in range(count)]
    return f"TM_SHUFFLE(tm_u{8 * element_bytes}x{count}, {a}, {b}, {', '.join(map(str, picks))})"


def _one_lane(family: str, vector: str, load: str, store: str, zip_lanes: Callable[..., str]) -> Vectors:
    """Its pieces are halves."""

    def load_pieces(addresses: Sequence[str]) -> str:
        return f"({vector})(tm_u64x2){{{', '.join(f'TM_AT(uint64_t, {at})' for at in addresses)}}}"

    def store_pieces(addresses: Sequence[str], value: str) -> list[str]:
        return [f"TM_AT(uint64_t, {at}) = ((tm_u64x2){value})[{half}];" for half, at in enumerate(addresses)]

    return Vectors(family, LANE_BYTES, vector, load, store, zip_lanes, load_pieces, store_pieces)


_AVX512 = _x86("avx512", 512, "_mm512_inserti32x4", "_mm512_extracti32x4_epi32")
_AVX2 = _x86("avx2", 256, "_mm256_inserti128_si256", "_mm256_extracti128_si256")
_NEON = _one_lane(
    "neon", "uint8x16_t", "vld1q_u8((const void *)({0}))", "vst1q_u8((void *)({0}), {1});", _neon_zip
)
_PORTABLE = _one_lane(
    "portable", "tm_u8x16", "TM_AT(tm_u8x16, {0})", "TM_AT(tm_u8x16, {0}) = {1};", _portable_zip
)


def vectors_of(architecture: str) -> list[Vectors]:
    """Widest first."""
    return [*{"x86_64": [_AVX512, _AVX2], "aarch64": [_NEON]}.get(architecture, []), _PORTABLE]
