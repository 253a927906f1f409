"""A plan as people read it: text for a terminal, and HTML for a notebook."""

import html

from tilemul._contract.reports import PlanRecord, SidePlan, shape_text, size_text
from tilemul._display.block_map_drawing import draw_svg, draw_text

_PLACES = {"service": "service (its own process, which spares a small product the hop to a worker)"}


class Plan(PlanRecord):
    """How a product would run. Print it, or let a notebook show it."""

    def __str__(self) -> str:
        lines = [f"{label:10} {text}" for label, text in self._facts()]
        lines += ["", self._map_title(), *(f"  {line}" for line in draw_text(self.tile_extents))]
        lines += ["", "rejected kernels"]
        lines += [f"  {_abridged(names)}: {reason}" for reason, names in self._rejections()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        rejections = [(reason, ", ".join(names)) for reason, names in self._rejections()]
        return (
            f"<div>{_table(self._facts())}<p>{html.escape(self._map_title())}</p>{draw_svg(self.tile_extents)}"
            f"<details><summary>{len(self.rejected)} rejected kernels</summary>"
            f"{_table(rejections)}</details></div>"
        )

    def _facts(self) -> list[tuple[str, str]]:
        splits = f", depth in {self.depth_splits} parts" if self.depth_splits > 1 else ""
        return [
            ("result", f"{shape_text(self.shape)} {self.dtype}"),
            ("kernel", self.kernel),
            ("placement", _PLACES.get(self.placement, self.placement)),
            ("tiles", f"{self.tiles:,}, {self.traversal} traversal{splits}"),
            ("memory", f"about {size_text(self.memory_bytes)}"),
            *self._traffic(),
            *_side_facts("a", self.a),
            *_side_facts("b", self.b),
            *([("scan", self.scan)] if self.scan else []),
        ]

    def _traffic(self) -> list[tuple[str, str]]:
        if self.read_bytes is None:
            return []
        return [
            ("traffic", f"reads {size_text(self.read_bytes)}, writes {size_text(self.written_bytes or 0)}")
        ]

    def _rejections(self) -> list[tuple[str, list[str]]]:
        """Groups the rejected kernels by reason. The rarest come first, since those came closest."""
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.rejected.items():
            names_by_reason.setdefault(reason, []).append(name)
        return sorted(names_by_reason.items(), key=lambda group: len(group[1]))

    def _map_title(self) -> str:
        shown = len(self.tile_extents)
        part = f"the first {shown:,} tiles" if shown * self.depth_splits < self.tiles else "tiles"
        return f"block map: {part} in the order of their visit"


def _abridged(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"


def _side_facts(name: str, side: SidePlan) -> list[tuple[str, str]]:
    packed = (
        f"{side.layout}, {size_text(side.packed_bytes)}, {side.shards_ready} of {side.shards} shards ready"
    )
    return [(name, f"{'cached' if side.cached else 'not cached'}: {side.reason}"), ("", packed)]


def _table(rows: list[tuple[str, str]]) -> str:
    style = "text-align:left;vertical-align:top"
    cells = (
        f'<tr><th style="{style};white-space:nowrap;padding-right:1em">{html.escape(head)}</th>'
        f'<td style="{style}">{html.escape(text)}</td></tr>'
        for head, text in rows
    )
    return f"<table>{''.join(cells)}</table>"
