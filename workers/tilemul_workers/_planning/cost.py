"""Rough times, for choosing a placement and a tile size. Being off by a factor of two does no harm."""

from typing import NamedTuple

from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.schemes import GROUP_DEPTH, PANELS
from tilemul_workers._ops.outputs import OutputKind
from tilemul_workers._planning.plan import ExecutionPlan
from tilemul_workers._planning.sparse_pairs import RowWork

PACK_BYTES_PER_SECOND = 1.5e9  # packing, and the copy into the object store
NETWORK_BYTES_PER_SECOND = 0.5e9


class Cost(NamedTuple):
    """The time of any rectangle of one product, over one group of depth."""

    kernel: Kernel
    terms: float  # multiplications in each score
    line_bytes: float  # read for each column
    scores_per_second: float
    output_kind: OutputKind
    transposed: bool
    items: int
    row_work: RowWork | None = None  # for two sparse sides, whose time goes by row, and not by score

    def core_seconds(self, rows: int, columns: int) -> float:
        """For so many narrow and wide lines."""
        if self.row_work is not None:
            return float(self.row_work.seconds[rows])
        arithmetic = 2 * rows * max(columns, 16) * self.terms / self.kernel.operations_per_second
        reading = columns * self.line_bytes / self.kernel.target.device.read_bytes_per_second
        selecting = self.output_kind.seconds(*((columns, rows) if self.transposed else (rows, columns)))
        selecting *= self.kernel.target.device.selecting_share
        return self.items * (max(arithmetic, reading) + rows * columns / self.scores_per_second + selecting)


def cost_of(plan: ExecutionPlan, terms: float) -> Cost:
    """`terms` are the multiplications in each score, over the whole depth."""
    device, terms = plan.kernel.target.device, min(terms, GROUP_DEPTH) if plan.groups > 1 else terms
    is_exact = plan.product.output_kind.selects or plan.needs.sums == "integer"
    return Cost(
        plan.kernel,
        terms,
        terms * PANELS[plan.kernel.scheme.wide].element_bytes,
        device.exact_scores_per_second if is_exact else device.scores_per_second,
        plan.product.output_kind,
        plan.transposed,
        plan.product.items,
        plan.row_work,
    )


def gather_cost(rows: int) -> float:
    """The cost of copying a column, packing it and multiplying these rows by it. One row costs 1."""
    return 125 + rows


def scan_cost(rows: int) -> float:
    """The cost of scanning a cached column for these rows, in the same unit."""
    return 3 + 0.4 * rows


def listing_cost(rows: int, allowed: int, columns: int) -> float:
    """The cost of a whole scan that reads only the allowed columns, in the same unit."""
    return 10 * allowed * (1 + rows) + 0.1 * columns * rows
