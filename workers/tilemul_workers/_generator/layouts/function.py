"""A tile function: its C, and the row of the table that says which moves it accepts (see `layout.h`)."""

from collections.abc import Iterable
from dataclasses import dataclass

ELEMENT_BYTES = (1, 2, 4, 8)

# Locals, because a store through `char *` could change the move for all that the compiler knows.
_PARAMETERS = [
    "const int64_t to = (intptr_t)move->to, from = (intptr_t)move->from;",
    *(
        f"const int64_t count{axis} = move->axes[{axis}].count, to{axis} = move->axes[{axis}].to_stride, "
        f"from{axis} = move->axes[{axis}].from_stride;"
        for axis in range(3)
    ),
    "(void)count0, (void)count1, (void)to0, (void)to1, (void)from0, (void)from1;",
]


@dataclass(frozen=True)
class TileFunction:
    name: str
    family: str
    body: tuple[str, ...]
    accepts: dict[str, int | str]
    """Fields of `tm_tile_function`."""

    def definition(self) -> str:
        head = f"TM_FOR_{self.family.upper()} static void {self.name}(const tm_move *move)"
        return "\n".join(block(head, [*_PARAMETERS, *self.body]))

    def table_row(self) -> str:
        needs = 0 if self.family == "portable" else f"TM_{self.family.upper()}"
        fields = {"run": self.name, "needs": needs} | self.accepts
        return "{" + ", ".join(f".{field} = {value}" for field, value in fields.items()) + "},"


def block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in body), "}"]


def loop(name: str, stop: str, step: int | str, body: Iterable[str]) -> list[str]:
    """A last step that would pass `stop` moves back to end there: copying twice is cheaper than a tail."""
    if step == 1:
        return block(f"for (int64_t {name} = 0; {name} < {stop}; {name}++)", body)
    head = f"for (int64_t next_{name} = 0; next_{name} < {stop}; next_{name} += {step})"
    return block(head, [f"const int64_t {name} = tm_min(next_{name}, {stop} - {step});", *body])
