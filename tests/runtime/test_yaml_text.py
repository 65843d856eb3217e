import random

from worldmodel._runtime.yaml_text import dump, load

SCALARS = {
    "1e-3": 0.001,
    ".5e3": 500.0,
    "-2.": -2.0,
    "010": 10,
    "0x10": 16,
    "1_000": 1000,
    "True": True,
    "~": None,
}
WORDS = ["no", "on", "12:30", "2024-03-01", "=", "1e", "a.py:f"]


def test_scalars_follow_yaml_1_2():
    assert {text: load(text)[0] for text in SCALARS} == SCALARS
    assert [load(word)[0] for word in WORDS] == WORDS


def test_any_text_is_read_back_as_it_was_written():
    rng, pieces = (
        random.Random(0),
        [*SCALARS, *WORDS, *"?:-,#&*!|>'\"%@[]{} \n\t\\é\x85\u2028\ufeff", "<<", ""],
    )
    for _ in range(200):
        key, value = ("".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(2))
        data = {"block": {key: [value, 1e-7]}, "flow": {key: value}}
        assert load(dump(data))[0] == data
