"""Tile functions that shuffle nothing: copies of whole units, and fills."""

from collections.abc import Iterator, Sequence

from tilemul_workers._generator.layouts.function import ELEMENT_BYTES, TileFunction, block, loop
from tilemul_workers._generator.layouts.vectors import Vectors

_TO = "to + i*to0 + j*to1 + k*to2"
_FROM = "from + i*from0 + j*from1 + k*from2"


def copies(families: Sequence[Vectors]) -> Iterator[TileFunction]:
    """Longest step first. The last one steps by a byte, and so accepts every move."""
    for vectors in families:
        step = vectors.store.format("target + {0}", vectors.load.format("source + {0}"))
        yield _copy(vectors.family, vectors.bytes, step)
    for size in reversed(ELEMENT_BYTES):
        element = f"uint{8 * size}_t"
        yield _copy("portable", size, f"TM_AT({element}, target + {{0}}) = TM_AT({element}, source + {{0}});")


def _copy(family: str, step_bytes: int, step: str) -> TileFunction:
    def each_unit(lines: list[str]) -> list[str]:
        body = [f"const int64_t target = {_TO}, source = {_FROM};", *lines]
        return loop("k", "count2", 1, loop("j", "count1", 1, loop("i", "count0", 1, body)))

    steps = block(f"for (int64_t at = 0; at < last; at += {step_bytes})", [step.format("at")])
    body = [
        f"const int64_t last = move->unit_bytes - {step_bytes};",
        *block("if (last == 0)", each_unit([step.format(0)])),
        *block("else", each_unit([*steps, step.format("last")])),
    ]
    return TileFunction(f"copy_{step_bytes}_{family}", family, tuple(body), {"least_unit_bytes": step_bytes})


def fills() -> Iterator[TileFunction]:
    for size in ELEMENT_BYTES:
        element = f"uint{8 * size}_t"
        row = [
            f"const {element} value = TM_AT({element}, from + j*from1 + k*from2);",
            "char *row = (char *)(to + j*to1 + k*to2);",
            *loop("i", "count0", 1, [f"TM_AT({element}, row + i*{size}) = value;"]),
        ]
        body = loop("k", "count2", 1, loop("j", "count1", 1, row))
        accepts: dict[str, int | str] = {"unit_bytes": size, "pattern": "TM_TO_ALONG_0 | TM_FROM_STILL"}
        yield TileFunction(f"fill_u{8 * size}_portable", "portable", tuple(body), accepts)
