import gc
import mmap
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

from tilemul_workers._machine.huge_pages import HugePages

MIB = 1 << 20


def address(array):
    return array.__array_interface__["data"][0]


@pytest.fixture
def store():
    """A file in shared memory, mapped whole as Ray maps its store, and its name."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(16 * MIB + mmap.PAGESIZE)
        yield np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8), file.name


def test_a_view_shows_the_same_bytes_aligned_as_in_the_file_and_read_only(store):
    memory, _ = store
    memory[:] = np.random.default_rng(0).integers(0, 256, len(memory), np.uint8)
    pages, before = HugePages(), memory.copy()
    for start, stop in [(192, 5 * MIB), (13 * MIB + 64, len(memory))]:
        view = pages.view(memory[start:stop])
        pages.expect(4 * MIB)
        assert address(view) != address(memory) + start
        assert address(view) % (2 * MIB) == start % (2 * MIB)
        assert np.array_equal(view, before[start:stop])
        assert not view.flags.writeable
    assert np.array_equal(memory, before)
    memory[-1] += 1
    assert view[-1] == memory[-1]


def test_a_view_keeps_its_object_and_mapping_alive_and_nothing_outlasts_it(store):
    memory, name = store

    def mappings():
        return Path("/proc/self/maps").read_text().count(name)

    shard = memory[: 4 * MIB]
    view, watched = HugePages().view(shard), weakref.ref(shard)
    del shard
    gc.collect()
    assert (watched() is not None, mappings(), view.sum()) == (True, 2, 0)
    del view
    assert (watched(), mappings()) == (None, 1)


def test_what_is_small_or_lies_elsewhere_is_left_as_it_is(store):
    memory, _ = store
    pages, elsewhere = HugePages(), np.zeros(4 * MIB, np.uint8)
    for array in (elsewhere, memory[:MIB], elsewhere, memory[::2], memory.view(np.float32)):
        assert pages.view(array) is array
