"""The loops of the top-k scan on x86 CPUs without VNNI.

Their byte multiply gives 16-bit sums of two products, and widening each one would cost as much again. So sums
stay in 16 bits over a window of steps. The wide side is the unsigned one, and `quantize.c` scales each
query until its positive terms within a window and lane add up to at most 128, and likewise its negative ones.
Then no sum can pass 255 * 128, which 16 bits hold.
"""

from collections.abc import Callable, Sequence
from textwrap import indent

from tilemul_workers._generator.multiply.instructions import on_x86

WINDOW_STEPS = 8
"""It must equal TM_WINDOW_DEPTH / 4."""

_MOST_UNROLLED_SUMS = 12  # with more, a whole window's code crowds the cache of decoded instructions
_MULTIPLY = on_x86("(i16v)MM_maddubs_epi16((__mi){b}, (__mi){a})")
_WIDEN = on_x86("(i32v)MM_madd_epi16((__mi){window}, MM_set1_epi16(1))")

Accumulate = Callable[[str, str, str], str]


def loop(steps: int, body: list[str]) -> str:
    """Repeats a body of so many steps while they are left."""
    header = f'_Pragma("GCC unroll 1") for (; steps >= {steps}; steps -= {steps}) {{'
    return "\n".join([header, indent("\n".join(body), "    "), "}"])


def window_loops(family: str, sums: Sequence[str], step: Callable[[Accumulate, int], list[str]]) -> list[str]:
    """`step` writes one step. The 32-bit sums live in memory, and the windows in registers."""

    def accumulate(operator: str) -> Accumulate:
        return lambda total, a, b: (
            f"w{total} {operator} {_MULTIPLY[family].format(a=a, b=b)}; TM_PIN(w{total});"
        )

    def window(steps: int) -> str:
        body = [f"i16v {', '.join(f'w{total}' for total in sums)};"]
        body += step(accumulate("="), 0)
        if len(sums) > _MOST_UNROLLED_SUMS and steps > 1:
            body += [f'_Pragma("GCC unroll 1") for (int done = 1; done < {steps}; done++) {{']
            body += [indent("\n".join(step(accumulate("+="), 1)), "    "), "}"]
        else:
            body += [line for index in range(1, steps) for line in step(accumulate("+="), index)]
        body += [f"{total} += {_WIDEN[family].format(window=f'w{total}')};" for total in sums]
        return loop(steps, body)

    return [window(WINDOW_STEPS), window(1)]
