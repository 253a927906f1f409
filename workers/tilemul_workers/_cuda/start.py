"""Opens a GPU, and takes it only if it gives the CPU's bits on a few small cases."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._cuda.engine import GpuEngine
from tilemul_workers._engine.device_errors import DeviceError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import FORMS, Framed, ShardLayout, pack_shard
from tilemul_workers._engine.native import LOAD_FAILURE
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.outputs import DENSE, Arrays, OutputKind
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK

_LEAST_CAPABILITY = 80  # for `cp.async` and the 8-bit `mma`


class _Case(NamedTuple):
    """A small product that a GPU must get right. The CPU always takes the plain product."""

    name: str
    scheme: str
    narrow: Array
    wide: Array
    epilogue: Epilogue
    output_kind: OutputKind = DENSE
    scan: str | None = None  # the GPU's scheme, if it differs


def _cases() -> Iterator[_Case]:
    random, single = np.random.default_rng(0), Epilogue(DTYPES["float32"])
    narrow, wide = (
        random.standard_normal((35, 270), np.float32),
        random.standard_normal((70, 270), np.float32),
    )
    narrow[0] *= np.float32(1e-42)
    narrow[1, 5], wide[3] = np.nan, wide[2]
    yield _Case("a float32 product", "f32", narrow, wide, single)
    yield _Case(
        "a float16 product", "f32_f16", narrow[:3], wide.astype("float16"), Epilogue(DTYPES["float16"])
    )
    double, doubles = (
        Epilogue(DTYPES["float64"]),
        (narrow[:, :40].astype(np.float64), wide[:, :40] / np.float64(3)),
    )
    yield _Case("a float64 product", "f64", *doubles, double)
    rows, lines = random.integers(0, 256, (35, 70), np.uint8), random.integers(-128, 128, (70, 70), np.int8)
    yield _Case("an 8-bit product", "u8_s8", rows, lines, Epilogue(DTYPES["int32"], integer_sums=True))
    queries, corpus = narrow[:, :40], random.standard_normal((600, 40), np.float32)
    yield _Case("a top-k search", "f32", queries, corpus, single, TopK(3), "scan")
    distances, near = dataclasses.replace(single, takes_root=True), Threshold(7.0, largest=False)
    yield _Case("a search by distance", "distance_f32", queries[:4], corpus, distances, near, "distance_scan")


def _run(engine: Engine | GpuEngine, case: _Case, scheme: str, form: str) -> Arrays:
    wide, dtype = case.wide, case.wide.dtype.name
    layout = ShardLayout(
        form, dtype, len(wide), wide.shape[1], FORMS[form].panel_lines(dtype, len(wide), 0, 0)
    )
    given = Framed(wide, wide[0]) if "centre" in layout.parts else wide
    shard = pack_shard(layout, given)
    extent = range(len(case.narrow)), range(len(wide))
    tile = Tile(scheme, None, (layout,), *extent, case.epilogue, output_kind=case.output_kind)
    return engine.run(tile, [case.narrow, engine.hold(shard) if isinstance(engine, GpuEngine) else shard])


def _bits(array: Array) -> bytes:
    """An array's bytes with every NaN made alike, since a NaN's payload is not promised."""
    return np.where(np.isnan(array), array.dtype.type(-1), array).tobytes()


def _check_bits(gpu: GpuEngine) -> None:
    cpu = Engine(1)
    for case in _cases():
        scheme = case.scan or case.scheme
        found = _run(gpu, case, scheme, SCHEMES[scheme].gpu_forms[1])
        expected = _run(cpu, case, case.scheme, "panels")
        if any(_bits(found[name]) != _bits(array) for name, array in expected.items()):
            raise DeviceError(f"{gpu.card.name} does not give the CPU's bits for {case.name}")


def open_gpu(index: int, cache_bytes: int | None = None) -> GpuEngine:
    """Opens a GPU and checks its bits. Raises `DeviceError` with the reason if it cannot be used."""
    if LOAD_FAILURE:
        raise DeviceError("its bits cannot be checked, as the CPU's kernels were not compiled")
    try:
        from tilemul_workers._cuda import compiler
        from tilemul_workers._cuda.driver import Driver
    except ModuleNotFoundError:
        raise DeviceError("the cuda extra is not installed; install Tilemul with [cuda]") from None
    with contextlib.ExitStack() as if_refused:
        driver = Driver(index)
        if_refused.callback(driver.release)
        if (capability := driver.card.capability) < _LEAST_CAPABILITY:
            raise DeviceError(
                f"{driver.card.name} has compute capability {capability / 10}, "
                f"and {_LEAST_CAPABILITY / 10} is needed"
            )
        gpu = GpuEngine(driver, compiler.machine_code(capability), cache_bytes)
        if_refused.callback(gpu.close)
        _check_bits(gpu)
        if_refused.pop_all()
    return gpu
