"""How lines reach a GPU, and results leave it."""

import numpy as np
import pytest

from tests.gpu.products import assert_same_bits, normal, pieces_of
from tests.workers.unpacking import unpack_shard
from tilemul_workers._cuda.driver import Driver
from tilemul_workers._cuda.workspace import Workspace
from tilemul_workers._engine.forms import ShardLayout, pack_shard


@pytest.mark.parametrize("form", ["gpu_rows", "gpu_fragments", "gpu_scan"])
def test_a_packed_form_gives_its_lines_back(form):
    lines = (40 * normal(70, 37)).astype("int8" if form == "gpu_fragments" else "float16").T
    layout = ShardLayout(form, lines.dtype.name, *lines.shape, 16)
    assert np.array_equal(unpack_shard(layout, pack_shard(layout, lines)), lines)


def test_the_next_piece_is_sent_and_launched_before_the_last_is_waited_for(shared_lib, monkeypatch):
    steps, upload, launch, fetch = [], Driver.upload, Workspace.launch, Workspace.fetch

    def noted_launch(space, name, *given):
        steps.extend(["multiply"] * name.startswith("multiply"))
        launch(space, name, *given)

    def noted_fetch(*given):
        arrived = fetch(*given)
        return lambda: steps.append("wait") or arrived()

    a, b = normal(384, 2), normal(2, 128)
    _handle = shared_lib.put(b.T)
    assert_same_bits(shared_lib, a[:1], b)  # which leaves `b` there
    monkeypatch.setattr(Driver, "upload", lambda *given: steps.append("send") or upload(*given))
    monkeypatch.setattr(Workspace, "launch", noted_launch)
    monkeypatch.setattr(Workspace, "fetch", noted_fetch)
    with pieces_of(shared_lib, 1 << 18):
        assert_same_bits(shared_lib, a, b)
    assert " ".join(steps) == "send multiply send multiply wait send multiply wait wait"
