"""A finished piece of a streamed product, as a record in its job's journal.

A record is a safetensors file. It holds what the worker sent back, so tiles that went to a sink are in none.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pydantic

from tilemul._contract.version import VERSION
from tilemul._contract.wire import tensors
from tilemul_workers._operands.source import changed_since_job_began
from tilemul_workers._planning.stream_plan import Bounds, StreamPlan
from tilemul_workers._running.pieces import StepDone
from tilemul_workers._store.journal import Journal

_Edges = tuple[int, int]


class Finished(NamedTuple):
    steps: Sequence[Bounds]
    answers: Sequence[StepDone]
    has_whole_tiles: bool


class _Heading(pydantic.BaseModel):
    steps: list[tuple[_Edges, _Edges, _Edges, list[str]]]  # each one's bounds, and the names of its arrays
    has_whole_tiles: bool


def _key(plan: StreamPlan) -> str:
    """Equal for plans of one product whose records can be mixed. With other workers, a plan may differ."""
    return f"{VERSION} {plan.edges} {len(plan.depths[0])} {plan.product.output_kind.mirrored}"


def _sources(plan: StreamPlan) -> dict[str, str]:
    return {"sources": " ".join(plan.versions)}


def record(journal: Journal, plan: StreamPlan, piece: Finished) -> None:
    outputs = [answer.arrays or {} for answer in piece.answers]
    arrays = {f"{at}/{name}": array for at, own in enumerate(outputs) for name, array in own.items()}
    steps = [
        (*((edges.start, edges.stop) for edges in step), [*own])
        for step, own in zip(piece.steps, outputs, strict=True)
    ]
    if arrays:
        heading = _Heading(steps=steps, has_whole_tiles=piece.has_whole_tiles)  # type: ignore[arg-type]
        metadata = {"plan": _key(plan), "piece": heading.model_dump_json()}
        journal.append(tensors.encode(arrays, metadata | _sources(plan)))


def replay(journal: Journal, plan: StreamPlan) -> Iterator[Finished]:
    """The pieces that earlier attempts finished under this plan. A new journal gets the sources' versions."""
    file = None
    for file in map(tensors.decode, journal.records()):
        if not file.metadata.items() >= _sources(plan).items():
            raise changed_since_job_began(plan.product.readers)
        if file.metadata.get("plan") != _key(plan):
            continue
        heading = _Heading.model_validate_json(file.metadata["piece"])
        steps = [Bounds(*(range(*edges) for edges in step[:3])) for step in heading.steps]
        outputs = [
            {name: file.array(f"{at}/{name}").copy() for name in step[3]}
            for at, step in enumerate(heading.steps)
        ]
        yield Finished(steps, [StepDone(own or None, 0, 0) for own in outputs], heading.has_whole_tiles)
    if file is None:
        journal.append(tensors.encode({}, _sources(plan)))
