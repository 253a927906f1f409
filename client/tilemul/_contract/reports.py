"""What `explain`, `cache`, `cluster` and `prune` report. These are diagnostics: their values may change."""

from pydantic import BaseModel, ByteSize, ConfigDict, Field


class _Report(BaseModel):
    model_config = ConfigDict(frozen=True)


class SidePlan(_Report):
    """What happens to one operand."""

    id: str | None = Field(description="The content id, where the operand is stored or was hashed.")
    layout: str = Field(description="The form that its shards take.")
    cached: bool = Field(description="Whether its shards are kept after the product.")
    reason: str
    shards: int
    shards_ready: int = Field(description="How many of them are in the cache now.")
    packed_bytes: int


class PlanRecord(_Report):
    """How a product would run."""

    shape: tuple[int, ...]
    dtype: str
    kernel: str = Field(description="The implementation, as family and types, such as `avx2_f32`.")
    rejected: dict[str, str] = Field(description="Every other implementation, and why it does not serve.")
    placement: str = Field(description="`workers`, `service` for the service's own process, or `embedded`.")
    tiles: int
    traversal: str
    depth_splits: int = Field(description="Into how many parts each tile's depth is cut.")
    tile_extents: list[tuple[int, int, int, int]] = Field(
        description="Row start, row stop, column start and column stop of the first tiles, in order."
    )
    memory_bytes: int = Field(description="An estimate of the memory held while it runs.")
    a: SidePlan
    b: SidePlan
    scan: str | None = Field(
        default=None, description="How the last search of this matrix went, and whether its scan gave up."
    )
    read_bytes: int | None = Field(
        default=None, description="What is read of sources, once decoded. Null unless the product streams."
    )
    written_bytes: int | None = Field(default=None, description="What is written to `out`, before encoding.")


class CacheInfo(_Report):
    """The prepacked cache. Hits, misses, evictions and entries count shards."""

    hits: int
    misses: int
    evictions: int
    bytes: int
    entries: int
    budget_bytes: int


class WorkerInfo(_Report):
    """One worker process."""

    name: str
    node: str
    pid: int
    threads: int
    kernels: list[str] = Field(description="The kernel families that it runs, best first.")
    device: str = Field(default="cpu", description="`cpu`, or its GPU's index and name.")


class ClusterInfo(_Report):
    """The workers that are alive now."""

    workers: list[WorkerInfo]
    unused_gpus: list[str] = Field(
        default=[], description="For each GPU that was asked for and refused, why."
    )


class Pruned(_Report):
    """What `prune` removed."""

    matrices: int
    bytes: int = Field(description="The size of their files.")


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def size_text(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(separator=" ")
