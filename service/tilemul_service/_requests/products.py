"""Runs a product:

    accepted = await products.accept(asked)   # every user error is raised here
    try:
        await accepted.start()
        await accepted.finished_within(None)
        outputs = accepted.outputs()
    finally:
        accepted.release()

All of it belongs on the event loop. For a small product against a warm matrix, none of it leaves the loop.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import JobCancelledError, UnavailableError
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.locations import is_location
from tilemul._contract.options import Options, stored_references, with_values
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import PlanRecord
from tilemul._contract.wire import query, tensors
from tilemul_service._metrics import Metrics
from tilemul_service._requests.memory_budget import MemoryBudget
from tilemul_service._requests.stages import seconds_by_stage
from tilemul_service._settings import Settings
from tilemul_workers import (
    TENSOR,
    Content,
    Disk,
    DiskScratch,
    Draft,
    FileMapping,
    Journal,
    Matrices,
    Operand,
    Product,
    ProductRequest,
    Result,
    Run,
    Scheduler,
    Sink,
    Storage,
    check_mappings,
    typed_operands,
    validate,
)

_CONVERT_ON_LOOP_BYTES = 256 << 10


@dataclass(eq=False)
class Products:
    settings: Settings
    scheduler: Scheduler
    matrices: Matrices
    disk: Disk
    memory: MemoryBudget
    metrics: Metrics
    storage: Storage
    started: set["AcceptedProduct"] = field(default_factory=set)
    stopped: bool = False

    async def accept(self, asked: ProductRequest, *, job_id: str | None = None) -> "AcceptedProduct":
        """Looks up and checks the request. A job that is taken up names its contents by id, listed or not."""
        options = asked.options
        hold = self.matrices.contents.hold if job_id else self.matrices.hold
        held: dict[str, Content] = {}
        try:
            references = stored_references(options)
            for side, given in (("a", asked.a), ("b", asked.b), *references.items()):
                if isinstance(given, str) and not (side in ("a", "b") and is_location(given)):
                    held[side] = hold(given)
            stored = {name: each.warm() or await asyncio.to_thread(each.load) for name, each in held.items()}
            a, b = stored.get("a", asked.a), stored.get("b", asked.b)
            if isinstance(a, str) or isinstance(b, str):
                a, b = await asyncio.to_thread(self._opened, a, b, asked.tensor)
            mappings = [mapping for each in (a, b, *stored.values()) for mapping in each.mappings]
            types = options.a_dtype, options.b_dtype
            if sum(side.data.nbytes for side in (a, b) if not side.typed) <= _CONVERT_ON_LOOP_BYTES:
                a, b = typed_operands(a, b, *types)
            else:
                a, b = await asyncio.to_thread(typed_operands, a, b, *types, DiskScratch(self.disk))
            if references:
                options = await asyncio.to_thread(
                    with_values, options, {name: stored[name].data for name in references}
                )
            product = validate(a, b, query.given(options), self.settings.max_result_bytes)
            sink = None
            if options.out is not None:
                sink = await asyncio.to_thread(
                    self.storage.sink, options.out, product, job_id, self._will_resume
                )
        except BaseException:
            for content in held.values():
                content.release()
            raise
        return AcceptedProduct(self, asked, a, b, options, product, list(held.values()), mappings, sink)

    def _opened(self, a: Operand | str, b: Operand | str, tensor: str | None) -> tuple[Operand, Operand]:
        """Opens the operands that are locations. Blocks."""
        options, allocate = parse_file_options(tensor=tensor), DiskScratch(self.disk).empty
        left = self.storage.operand(a, "a", options, allocate) if isinstance(a, str) else a
        right = (
            left if b == a else self.storage.operand(b, "b", options, allocate) if isinstance(b, str) else b
        )
        return self.storage.paired(left, right, allocate)

    def _will_resume(self, error: BaseException) -> bool:
        """Whether a job that ended so is run again, by this process or by the next."""
        return self.stopped or isinstance(error, UnavailableError)

    def stop(self) -> None:
        """Ends every run, and refuses new ones."""
        self.stopped = True
        for accepted in list(self.started):
            accepted.cancel()


def stopping_error() -> UnavailableError:
    return UnavailableError("the server is stopping; try again when it is back", retry_after=1)


class AcceptedProduct:
    """An accepted product, with what it holds: its stored operands, its run, and room for its results."""

    def __init__(
        self,
        products: Products,
        asked: ProductRequest,
        a: Operand,
        b: Operand,
        options: Options,
        product: Product,
        held: list[Content],
        mappings: list[FileMapping],
        sink: Sink | None,
    ) -> None:
        self.tensor, self._sink = asked.tensor, sink
        self.a, self.b, self.options, self.product = a, b, options, product
        # The name, id or location that each operand was given by.
        self.a_ref = asked.a if isinstance(asked.a, str) else None
        self.b_ref = asked.b if isinstance(asked.b, str) else None
        self.run: Run | None = None
        self.stage_seconds: dict[str, float] = {}
        self._products = products
        self._held, self._mappings = held, mappings
        self._owners = 1
        self._cancelled = False
        self._memory_bytes = 0
        self._draft: Draft | None = None
        self._ended = asyncio.Event()

    @property
    def result_bytes(self) -> int:
        """The room that the server needs for the result."""
        return 0 if self._sink else self.product.result_bytes

    async def explain(self) -> PlanRecord:
        return await asyncio.to_thread(self._products.scheduler.explain, self.product)

    async def start(self, journal: Journal | None = None) -> None:
        products, out = self._products, None
        if products.memory.take(self.result_bytes):
            self._memory_bytes = self.result_bytes
        elif not self.product.output_kind.sparse:
            out = await asyncio.to_thread(self._map_results)
        if products.stopped:
            raise stopping_error()
        self.run = products.scheduler.submit(
            self.product,
            out,
            deadline_seconds=products.settings.deadline_seconds,
            allocate=DiskScratch(products.disk).empty,
            sink=self._sink,
            journal=journal,
        )
        products.started.add(self)
        loop, wake = asyncio.get_running_loop(), self._ended.set
        self.run.future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake))
        if self._cancelled:
            self.run.cancel()

    async def finished_within(self, seconds: float | None) -> bool:
        """Waits for the run, and returns whether it ended in that time."""
        assert self.run is not None
        if not self.run.future.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._ended.wait()
        return self.run.future.done()

    def check_files(self) -> None:
        """Raises if a stored file was damaged since it was looked up."""
        check_mappings(self._mappings)

    def outputs(self) -> Result:
        """The results of a finished run, or its error."""
        assert self.run is not None
        self.check_files()
        try:
            outputs = self.run.future.result(timeout=0)
        except JobCancelledError:
            if self._products.stopped:
                raise stopping_error() from None
            raise
        self.stage_seconds = seconds_by_stage(self.run.spans)
        self._products.metrics.count_stages(self.stage_seconds)
        return outputs

    async def store(self, outputs: Result) -> MatrixRecord:
        """Keeps the result under the name that `store_as` gave."""
        put = self._products.matrices.put
        return await asyncio.to_thread(put, outputs["result"], self.options.store_as, self._draft)

    def draft_of(self, outputs: Result) -> Draft:
        """The results as a safetensors file, which this product discards unless it is published. Blocks."""
        self._draft = self._draft or self._products.disk.draft_of(tensors.encode(outputs))
        return self._draft

    def cancel(self) -> None:
        self._cancelled = True
        if self.run is not None and not self.run.future.done():
            self.run.cancel()

    def retain(self) -> None:
        """Adds an owner. Each calls `release` once, and the last one's call cancels an unfinished run."""
        self._owners += 1

    def release(self) -> None:
        self._owners -= 1
        if self._owners:
            return
        self.cancel()
        self.run = None  # frees the results, even if something still refers to us
        self._products.started.discard(self)
        self._products.memory.give_back(self._memory_bytes)
        for content in self._held:
            content.release()
        if self._draft is not None:
            self._draft.discard_soon()

    def _map_results(self) -> dict[str, Array]:
        # With `store_as`, the file is laid out as a stored matrix, so that storing it is only a rename.
        outputs = self.product.outputs
        names = {name: name if self.options.store_as is None else TENSOR for name in outputs}
        layout = {names[name]: (output.shape, output.dtype) for name, output in outputs.items()}
        self._draft, arrays = self._products.disk.draft_arrays(layout)
        return {name: arrays[names[name]] for name in outputs}
