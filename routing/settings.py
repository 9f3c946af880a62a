"""The flags of switch.py."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from routing.labels import FEWEST
from routing.rule import Aim
from runtime.log import require
from runtime.settings import Preset, Sampling, Writing
from text.client import Server
from text.rows import Row
from weights import checkpoint

POINT = ("keep", "think_rate", "price", "early_exit")  # the flags that choose what is fitted to the replies
SCORING = ("reward", "judge", "judge_url", "judge_key_variable", "judge_request")  # which leave the replies as they are
PRIVATE = ("url", "judge_url", "request", "judge_request")  # a server's address is no one else's business
DRAWING: Row = {"temperature": None, "top_p": None, "top_k": None, "min_p": 0, "repetition_penalty": 1}  # if neutral
DRAWING |= {"presence_penalty": 0, "frequency_penalty": 0, "typical_p": 1, "no_repeat_ngram_size": 0, "logit_bias": {}}


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Writing, Server, Sampling):
    """Write OUT/model and OUT/adapter, with the replies that they were fitted to and a report on the trade-off."""

    model: str
    """A hybrid model: a Hugging Face folder, a hub id or a training run's folder."""
    data: str | None = None
    """A prompts file, or a log of requests. Rows that cannot be used are counted and skipped."""
    reward: str | None = None
    """A reward model, exact, math, ifeval, code, choice, file.py:function, or a mix such as math,code,MODEL.
    With no gold answers, agree or judge compare each direct reply with the thinking one.
    Default: the scores in --samples, or if no row has a gold answer, Nexusflow/Athene-RM-8B."""
    url: str | None = None
    """Sample from a server of the same model, such as http://localhost:8000/v1. No GPU is then used here,
    unless CUDA_VISIBLE_DEVICES names one."""
    served_name: str | None = None
    """The model's name on that server. Default: the first that it lists."""
    judge: str | None = None
    """For --reward judge, a model's name at --judge-url."""
    judge_url: str | None = None
    """The judge's server. Default: --url."""
    judge_key_variable: str | None = None
    """As --key-variable is for --url."""
    judge_request: str = "{}"
    """As --request is for --url."""
    dry_run: bool = False
    """Sample a few prompts, write nothing, and say what thinking gains and what the whole run would cost."""
    samples: str | None = None
    """An earlier run's samples.jsonl, to fit to in place of new replies."""
    out: str
    """The folder to write to."""
    prompts: int = 0
    """At most this many distinct prompts are used. Raise it on a finished run, and only the new ones are sampled.
    0 stands for 1,000 of --data, or all of --samples."""
    k: int = 3
    """Replies to each prompt. One thinks, since thoughts are most of the cost, and the others are direct."""
    keep: float | None = None
    """Spend the fewest tokens that keep this share of the best gain on the curve. Default: 0.95.
    Any of these three flags also writes a model whose gain could be noise."""
    think_rate: float | None = None
    """Or think on this share of the prompts."""
    price: float | None = None
    """Or think where that gains more than this reward for each thousand tokens."""
    early_exit: bool = False
    """Also close each thought at the first paragraph break where its answer is settled. This changes thoughts."""
    temperature: float | None = None  # type: ignore[assignment]
    """0 is greedy. Default: the model's own, from its generation_config.json, or else 0.7."""
    top_p: float | None = None  # type: ignore[assignment]
    """Draw from the fewest tokens that hold this much probability. Default: the model's own, or else 1."""
    top_k: int | None = None  # type: ignore[assignment]
    """Draw from this many of the likeliest tokens; 0 means all. Default: the model's own, or else 0."""

    def __post_init__(self) -> None:
        if None not in (self.temperature, self.top_p, self.top_k):
            super().__post_init__()
        given = [value for value in (self.keep, self.think_rate, self.price) if value is not None]
        require(len(given) <= 1 and all(map(math.isfinite, given)), "give one number: --keep, --think-rate or --price")
        require(0 <= (self.keep or self.think_rate or 0) <= 1, "--keep and --think-rate lie from 0 to 1")
        require(self.data or self.samples, "give --data, or the --samples of an earlier run")
        require(
            self.k >= 2 and (self.prompts or FEWEST) >= FEWEST,
            f"--k must be at least 2, and --prompts at least {FEWEST}",
        )
        require(self.reward != "judge" or (self.judge and (self.judge_url or self.url)), "give --judge and --judge-url")
        require(not (self.url and self.answer_prefix), "--answer-prefix needs our own sampler, so it takes no --url")
        require(not (self.dry_run and self.samples), "--dry-run tries new replies, so it takes --data and no --samples")
        require(
            self.reward or not (self.samples and self.early_exit), "--early-exit scores real answers: give --reward"
        )

    @property
    def source(self) -> str:
        """The file that the prompts come from."""
        return str(self.samples or self.data)

    @property
    def aim(self) -> Aim:
        return Aim(self.keep, self.think_rate, self.price)

    @property
    def public(self) -> Row:
        """What a card shows."""
        return {name: value for name, value in asdict(self).items() if name not in PRIVATE}


def as_served(config: Config, vocab_size: int) -> Config:
    """With the model's own settings for drawing tokens, where no flag gives them."""
    own = checkpoint.read_json(checkpoint.locate(config.model, ["*.json", "*.jinja"]) / "generation_config.json")
    own |= {"temperature": 0} if own.get("do_sample") is False else {}
    own |= {"top_k": 0} if not 0 < (own.get("top_k") or 0) < vocab_size else {}
    for name in ("temperature", "top_p", "top_k"):
        if getattr(config, name) is None:
            config = replace(config, **{name: getattr(Sampling, name) if own.get(name) is None else own[name]})
    return config


def not_applied(source: checkpoint.Checkpoint, requests: list[Row]) -> list[str]:
    """The settings for drawing tokens, in the model's files or in the log, that the replies here were drawn without."""

    def given(holder: Row) -> set[str]:
        return {name for name, neutral in DRAWING.items() if holder.get(name) not in (None, neutral)}

    own = given(checkpoint.read_json(Path(str(source.folder), "generation_config.json"))) - {
        "temperature",
        "top_p",
        "top_k",
    }
    logged = set().union(*(given(part) for row in requests for part in (row, *row.values()) if isinstance(part, dict)))
    return [*(f"the model's {name}" for name in sorted(own)), *(f"the requests' {name}" for name in sorted(logged))]
