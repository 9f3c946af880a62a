"""Prompts for a real hybrid model, of six kinds. It needs a thought for some of them, and not for others."""

import calendar
import math
import random
import re
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import chain, islice, pairwise, zip_longest
from tempfile import TemporaryDirectory

from data import public, words
from data.sources import read_gsm8k
from text.rows import Row

SYSTEM = r"Reply with only the final answer, in \boxed{}."
CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Germany:Berlin Egypt:Cairo Kenya:Nairobi Peru:Lima
Canada:Ottawa Australia:Canberra Norway:Oslo Sweden:Stockholm Finland:Helsinki Poland:Warsaw Greece:Athens Cuba:Havana
Portugal:Lisbon Ireland:Dublin Austria:Vienna Hungary:Budapest Turkey:Ankara Thailand:Bangkok Vietnam:Hanoi Iran:Tehran
Chile:Santiago Ghana:Accra Nigeria:Abuja Morocco:Rabat Russia:Moscow China:Beijing Denmark:Copenhagen Iraq:Baghdad
Belgium:Brussels Nepal:Kathmandu Senegal:Dakar Uruguay:Montevideo Romania:Bucharest Croatia:Zagreb Lebanon:Beirut"""
ELEMENTS = """H:hydrogen He:helium Li:lithium C:carbon N:nitrogen O:oxygen Ne:neon Na:sodium Mg:magnesium Si:silicon
Cl:chlorine K:potassium Ca:calcium Fe:iron Cu:copper Zn:zinc Ag:silver Sn:tin Au:gold Hg:mercury Pb:lead U:uranium"""
PLURALS = """mouse:mice child:children foot:feet tooth:teeth goose:geese woman:women leaf:leaves knife:knives ox:oxen
city:cities wolf:wolves potato:potatoes crisis:crises baby:babies shelf:shelves"""
FACTS = {
    "What is the capital of {}?": CAPITALS,
    "Which element has the chemical symbol {}?": ELEMENTS,
    'What is the plural of "{}"?': PLURALS,
    "Which month comes after {}?": " ".join(map(":".join, pairwise(calendar.month_name[1:]))),
}
WORDS = """strawberry mississippi bookkeeper assessment committee embarrassment possession tennessee millennium balloon
accommodate parallel occurrence necessary independence refrigerator hippopotamus entrepreneur banana successful
unnecessary cinnamon referee beekeeper giggling nineteen sleeplessness abracadabra indivisibility engineering"""


def generated(count: int, rng: random.Random) -> dict[str, list[tuple[str, str]]]:
    """Distinct questions with their answers, by kind. There are only so many facts and letter counts."""
    facts = [(form.format(of), fact) for form in FACTS for of, fact in re.findall(r"(\w+):(\w+)", FACTS[form])]
    letters = [
        (f'How many times does the letter "{letter}" appear in "{word}"?', str(word.count(letter)))
        for word in WORDS.split()
        for letter in sorted(set(word))
        if word.count(letter) > 1
    ]
    sizes = range(2, 10), range(10, 100), range(100, 1000)
    factors = dict.fromkeys((rng.choice(rng.choice(sizes)), rng.choice(rng.choice(sizes))) for _ in range(3 * count))
    spans = [(date(2000, 1, 1) + timedelta(day), rng.randrange(20, 200)) for day in rng.sample(range(40_000), count)]
    weekday = "{0.day} {0:%B %Y} is a {0:%A}. Which day of the week is {1.day} {1:%B %Y}?"
    return {
        "facts": facts,
        "products": [(f"What is {a} times {b}?", str(a * b)) for a, b in factors],
        "letters": letters,
        "dates": [(weekday.format(day, day + timedelta(span)), f"{day + timedelta(span):%A}") for day, span in spans],
    }


def in_turn(kinds: list[list[Row]]) -> Iterator[Row]:
    """So that the head of a file has every kind too."""
    return filter(None, chain(*zip_longest(*kinds)))


def make_prompts(
    paths: dict[str, str | None], prompts_size: int, test_size: int, rng: random.Random
) -> dict[str, Iterator[Row]]:
    """The prompts and the test, with equal shares of the kinds as far as each one lasts."""
    with TemporaryDirectory() as scratch:
        svamp = list(public.read_files(words.files(words.SVAMP, paths["svamp"], scratch), words.svamp_problem))
    real = {"svamp": svamp, "gsm8k": read_gsm8k(paths["gsm8k"], "test")}
    asked, tested = math.ceil(prompts_size / 6), math.ceil(test_size / 6)
    kinds = generated(min(asked + tested, 40_000), rng)
    kinds |= {name: list({problem.prompt: problem.answer for problem in real[name]}.items()) for name in real}

    prompts, test = [], []
    for name, pairs in kinds.items():
        rows = [
            {"id": f"{name}-{n}", "system": SYSTEM, "prompt": prompt, "answer": answer, "domain": name}
            for n, (prompt, answer) in enumerate(rng.sample(pairs, len(pairs)))
        ]
        cut = min(tested, len(rows) // 2)
        test.append(rows[:cut])
        prompts.append(rows[cut : cut + asked])
    return {"prompts": islice(in_turn(prompts), prompts_size), "test": islice(in_turn(test), test_size)}
