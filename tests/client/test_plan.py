from xml.etree import ElementTree

import numpy as np

from tilemul._display.block_map_drawing import draw_svg, draw_text

U_ORDER = [(0, 100, 0, 64), (100, 150, 0, 64), (100, 150, 64, 128), (0, 100, 64, 128)]


def test_the_text_map_joins_tiles_in_the_order_of_their_visit():
    assert draw_text(U_ORDER) == [
        "row \\ col   0   64",
        "        0   0    3",
        "            v    ^",
        "      100   1 >  2",
    ]


def test_a_plan_prints_in_any_encoding(tm):
    plan = tm.explain(np.ones((2, 2)), np.ones((2, 2))).model_copy(update={"tile_extents": U_ORDER})
    assert "1 >  2" in str(plan)
    assert str(plan).isascii()


def test_a_wide_map_is_cut_to_fit_a_terminal():
    lines = draw_text([(0, 8, left, left + 10_000) for left in range(0, 2_000_000, 10_000)])
    assert max(map(len, lines)) <= 100
    assert "of 1 x 200" in lines[-1]


def test_the_picture_has_every_tile_to_scale():
    tiles = ElementTree.fromstring(draw_svg(U_ORDER)).findall("{*}rect")
    assert [float(tile.get("height")) for tile in tiles] == [280, 140, 140, 280]


def test_a_plan_prints_all_that_it_decided(tm):
    plan = tm.explain(
        np.ones((8, 64), np.float32), tm.put(np.ones((64, 96), np.float32)), traversal="hilbert"
    )
    assert plan.rejected
    for words in (
        plan.kernel,
        plan.placement,
        "hilbert",
        plan.a.reason,
        plan.b.reason,
        *plan.rejected.values(),
    ):
        assert words in str(plan)
    assert "8 x 96 float32" in repr(plan)


def test_a_notebook_gets_well_formed_html_in_which_text_stays_text(tm):
    plan = tm.explain(np.ones((0, 2)), np.ones((2, 2))).model_copy(update={"rejected": {"<b>": "a < b & c"}})
    assert "a < b & c" in "".join(ElementTree.fromstring(plan._repr_html_()).itertext())


def test_a_printed_plan_has_one_line_for_each_reason_and_a_notebook_every_name(tm):
    rejected = dict.fromkeys(["p", "q", "r"], "wrong type") | {"s": "no such CPU"}
    plan = tm.explain(np.ones((2, 2)), np.ones((2, 2))).model_copy(update={"rejected": rejected})
    assert str(plan).splitlines()[-2:] == ["  s: no such CPU", "  p and 2 more: wrong type"]
    assert "p, q, r" in plan._repr_html_()
