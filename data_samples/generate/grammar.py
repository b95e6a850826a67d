"""Random text from templates, and the words that all sources share."""

import random
import re
from collections.abc import Mapping

Grammar = Mapping[str, list[str]]


def words(text: str) -> list[str]:
    return text.split()


def options(text: str) -> list[str]:
    return text.split("|")


WORDS: Grammar = {
    "name": words(
        "data value result item count index path name size key node line text total buffer config user row "
        "token batch state offset limit queue cache entry record field score weight event header stream "
        "layer shape label block frame query route timer window"
    ),
    "action": words(
        "get set read write load save parse build find update merge split check format sort scan reset "
        "encode fetch close flush render"
    ),
    "thing": words(
        "river house garden road letter window market bridge lamp field boat clock mountain kitchen orchard "
        "harbour lantern meadow tower forest basket village mirror journey winter engine library island "
        "staircase chimney cellar fountain"
    ),
    "who": words(
        "farmer child teacher sailor baker doctor traveller painter miller weaver gardener clerk shepherd "
        "carpenter musician fisher"
    ),
    "quality": words(
        "old small quiet bright cold narrow green distant heavy empty warm crooked patient golden silent "
        "dusty gentle hollow"
    ),
    "goods": words("apples coins books pencils tickets eggs stamps marbles bottles candles shells buttons"),
    "colour": words("red blue green white black yellow grey brown"),
}

_SLOT = re.compile(r"«(\w+)(?:\*(\d+))?»")


def expand(template: str, grammar: Grammar, rng: random.Random) -> str:
    """Fill each «rule» with one of its options, and each «rule*4» with one to four. «n» is a number."""

    def one(rule: str) -> str:
        if rule == "n":
            return str(rng.randint(0, rng.choice([9, 99, 999])))
        if rule == "Name":
            return one("name").capitalize()
        choices = grammar.get(rule) or WORDS[rule]
        # Earlier options are commoner, so that frequencies fall off with rank as they do in real text.
        return expand(choices[int(len(choices) * rng.random() ** 1.5)], grammar, rng)

    return _SLOT.sub(
        lambda slot: "".join(one(slot[1]) for _ in range(rng.randint(1, int(slot[2] or 1)))), template
    )
