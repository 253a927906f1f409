"""How a text becomes words."""

import pytest

from tilemul_workers._collections.words import words_of


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't split_me, X-15 3.5!", "don t split me x 15 3 5"),
        ("Straße STRASSE ﬁn ΟΔΟΣ οδος", "strasse strasse fin οδοσ οδοσ"),
        ("Cafe\u0301 café \uff21\uff22", "café café ab"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("東京都に行く。猫、GPU版です", "東京 京都 都に に行 行く 猫 gpu 版で です"),
        ("ｺｰﾋｰ 한국어를", "コー ーヒ ヒー 한국 국어 어를"),
        ("น้ำดี", "น้\u0e4dา าดี"),
        ("a\ud83d b 🙂 \0 c", "a b c"),
        ("", ""),
    ],
)
def test_words_are_runs_of_letters_marks_and_digits_or_else_pairs(text, words):
    assert words_of([text], None) == [words.split()]


def test_a_language_stems_and_drops_no_word():
    assert words_of(["The caches were Running", "東京 \ud83d"], "english") == [
        ["the", "cach", "were", "run"],
        ["東京"],
    ]
