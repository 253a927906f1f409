"""Pictures of a block map: where each tile lies in the result, and when it is visited."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

Extent: TypeAlias = tuple[int, int, int, int]  # row start and stop, column start and stop

_MOST_ROWS, _LINE_CHARACTERS = 16, 100
_SVG_SIDE, _SVG_SHORTEST_SIDE = 420, 48
_CORNER = "row \\ col"
_ARROWS = {(0, 1): ">", (0, -1): "<", (1, 0): "v", (-1, 0): "^"}  # ASCII, which any output can encode


def draw_text(extents: Sequence[Extent]) -> list[str]:
    """A grid of visit numbers, with arrows between neighbours that are visited in turn."""
    if not extents:
        return ["(none)"]
    tops, lefts = (sorted({extent[edge] for extent in extents}) for edge in (0, 2))
    places = [(tops.index(top), lefts.index(left)) for top, _, left, _ in extents]
    # Tiles take the even cells, and arrows the odd ones between them.
    cells: dict[tuple[int, int], str] = {}
    for visit, (row, column) in enumerate(places):
        cells.setdefault((2 * row, 2 * column), str(visit))
    for (row, column), (next_row, next_column) in itertools.pairwise(places):
        if arrow := _ARROWS.get((next_row - row, next_column - column)):
            cells[row + next_row, column + next_column] = arrow

    width = max(len(str(len(extents) - 1)), len(str(lefts[-1])))
    margin = max(len(_CORNER), len(str(tops[-1])))
    rows, columns = min(len(tops), _MOST_ROWS), min(len(lefts), (_LINE_CHARACTERS - margin) // (width + 3))

    def line(label: object, texts: Sequence[str]) -> str:
        padded = (text.rjust(1 if index % 2 else width) for index, text in enumerate(texts))
        return f"{label:>{margin}}  {' '.join(padded)}".rstrip()

    across = range(2 * columns - 1)
    lines = [line(_CORNER, ["" if x % 2 else str(lefts[x // 2]) for x in across])]
    for y in range(2 * rows - 1):
        lines.append(line("" if y % 2 else tops[y // 2], [cells.get((y, x), "") for x in across]))
    if (rows, columns) != (len(tops), len(lefts)):
        lines.append(f"(the top left {rows} x {columns} of {len(tops)} x {len(lefts)})")
    return lines


def draw_svg(extents: Sequence[Extent]) -> str:
    """The tiles to scale, darker as they come later, under a line that follows the traversal."""
    if not extents:
        return ""
    rows, columns = (max(1, *(extent[edge] for extent in extents)) for edge in (1, 3))
    height, width = (
        max(_SVG_SIDE * size / max(rows, columns), _SVG_SHORTEST_SIDE) for size in (rows, columns)
    )
    shapes, centres = [], []
    for visit, (top, bottom, left, right) in enumerate(extents):
        x, y = left * width / columns, top * height / rows
        w, h = (right - left) * width / columns, (bottom - top) * height / rows
        shapes.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" stroke="#888" fill="#3b82f6" '
            f'fill-opacity="{0.1 + 0.6 * visit / len(extents):.2f}">'
            f"<title>tile {visit}: rows {top}:{bottom}, columns {left}:{right}</title></rect>"
        )
        centres.append((x + w / 2, y + h / 2))
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in centres)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="block map" '
        f'width="{width:.0f}" height="{height:.0f}">{"".join(shapes)}'
        f'<polyline points="{path}" fill="none" stroke="#ea580c" stroke-width="2" pointer-events="none"/>'
        f'<circle cx="{centres[0][0]:.1f}" cy="{centres[0][1]:.1f}" r="4" fill="#ea580c"/></svg>'
    )
