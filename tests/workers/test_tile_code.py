"""Tuning that changes no result, and so shows only in the C that is generated."""

import functools
import re

from tilemul_workers._generator.multiply.kernels import kernel_sources

_sources = functools.cache(lambda: "".join(kernel_sources("x86_64", ()).values()))


def code_of(function):
    return re.search(rf"void {function}\(.*?\n}}\n", _sources(), re.DOTALL)[0]


def test_only_a_strip_that_outgrows_the_first_level_cache_is_fetched_into_it():
    assert "prefetch(b + " in code_of("avx512_f32_8x48")
    assert "prefetch(b + " not in code_of("avx2_f32_6x16")


def test_a_tile_of_many_streams_leaves_them_to_the_hardware():
    assert "prefetch(ahead" not in code_of("avx512_scan_direct_1x128")
    assert "prefetch(ahead" in code_of("avx512_byte_windows_8x48")


def test_a_large_window_is_a_loop():
    assert code_of("avx512_byte_windows_8x48").count("maddubs") == 3 * 24


def test_avx512_widens_bytes_to_floats_without_converting():
    assert "convertvector" not in code_of("avx512_f32_s8_direct_1x128")
