"""Under a narrow mask, the scan reads only the lines that are allowed."""

import numpy as np
import pytest
import scipy.sparse

from tests.workers.test_scan import SCANS, axes_of, frame_for, is_on_cpu, plain, vectors
from tests.workers.tiles import bits, name_of, run
from tilemul._contract.sparse import canonical
from tilemul_workers._engine.tile import PASSES
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import TopK

COLUMNS = 5003


@pytest.mark.parametrize("kernel", list(filter(is_on_cpu, SCANS)), ids=name_of)
@pytest.mark.parametrize("axes", [None, "first"])
@pytest.mark.parametrize(
    ("kind", "wide", "kept"),
    [
        ("plain", "float32", TopK(5)),
        ("duplicates", "float16", TopK(200, largest=False)),
        ("not finite", "float32", Threshold(11.0)),
    ],
)
def test_it_has_the_plain_products_bits_and_takes_no_pass(kernel, axes, kind, wide, kept):
    random, places = np.random.default_rng(0), np.arange(COLUMNS)
    a, b = np.float32(vectors("plain", random, 4, 64)), vectors(kind, random, COLUMNS, 64).astype(wide).T
    epilogue = Epilogue(a.dtype, takes_root=kernel.scheme.differences)
    frame = frame_for(kernel, b, axes and axes_of(axes, 64))

    def share_taken_by_passes(mask):
        found = run(kernel, a, b, epilogue, top_k=kept, shard_lines=2600, frame=frame, mask=mask)
        expected, passed = plain(kernel, a, b, epilogue, top_k=kept, mask=mask), found.pop(PASSES).sum()
        assert {name: bits(x) for name, x in found.items()} == {name: bits(x) for name, x in expected.items()}
        return passed / (len(a) * COLUMNS)

    sparse, ends = places % 97 == 5, np.isin(places, [0, 2599, 2600, COLUMNS - 1])
    exclude = canonical(scipy.sparse.csr_array(random.random((4, COLUMNS)) < 0.5), "exclude")
    assert share_taken_by_passes(Mask((sparse,))) == 0
    assert share_taken_by_passes(Mask((sparse, ends, places < 0), np.array([0, 1, 1, 2]), exclude)) == 0
    assert share_taken_by_passes(Mask((sparse,), start=np.array([0, 5, 6, 900]), skip=np.full(4, 102))) == 0
    assert share_taken_by_passes(Mask((sparse, None), np.array([0, 0, 1, 0]))) == 1
    assert 0 < share_taken_by_passes(Mask((places < 900,))) < 0.6
