"""People's requests to an assistant, from CLINC150, each to be named by its intent. A thought gains nothing here.

The thoughts are made by a rule: they list the request's three longest words, which tells the model nothing new.
"""

import random
from tempfile import TemporaryDirectory

from data import public, words
from data.sources import Problem, Splits
from runtime.log import require
from text.overlap import loose_key
from text.rows import Row

SOURCE, FILE = "https://raw.githubusercontent.com/clinc/oos-eval/828f809", "data/data_small.json"
EVERY = 8  # of the 150 intents, in alphabetical order. A small model learns 19 from a few hundred examples


def problem(request: str, intent: str) -> Problem:
    longest = sorted(request.split(), key=len, reverse=True)[:3]
    name = intent.replace("_", " ")
    return Problem(f"Name the intent: {request}", f"The longest words are {', '.join(longest)}.", name, name, "intents")


def parts(file: Row) -> list[list[Problem]]:
    """The file is one object, which holds a list of [request, intent] for each of CLINC150's own splits."""
    splits = [public.column(file, name, kind=list) for name in ("train", "val", "test")]
    pairs = [pair for split in splits for pair in split]
    valid = all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs)
    require(valid, "each entry of CLINC150 must be [request, intent]")
    kept = sorted({intent for _, intent in pairs})[::EVERY]
    return [[problem(request, intent) for request, intent in split if intent in kept] for split in splits]


def added_to(others: Splits, path: str | None) -> Splits:
    """Each split gains as many requests as it has problems, as far as they last. No seed changes which."""
    with TemporaryDirectory() as scratch:
        files = public.files("", "data_small.json*", path) if path else words.files([FILE], None, scratch, SOURCE)
        train, validation, test = next(public.read_files(files, parts))
    rng = random.Random(0)
    for split in train, validation, test:
        rng.shuffle(split)
    held = {loose_key(request.prompt) for request in validation + test}
    train = [request for request in train if loose_key(request.prompt) not in held]
    cut = len(others.prompts)
    pools = train[cut:], train[:cut], test, validation
    mixed = [old + new[: len(old)] for old, new in zip(vars(others).values(), pools, strict=True)]
    return Splits(*(rng.sample(split, len(split)) for split in mixed))
