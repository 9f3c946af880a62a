"""Flags that several commands share. A command's own Config inherits the groups that it needs."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from runtime.flags import require_positive
from runtime.log import require

Mode = Literal["auto", "think", "direct"]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Writing:
    overwrite: bool = False
    """If --out holds other work, move that aside to a folder named replaced-N, and start afresh."""
    accept_changes: bool = False
    """Go on although the code or the reward has changed."""
    refresh: bool = False
    """What train.sh gives. A stale evaluation or report is made again, as with --overwrite. Finished data and models
    are kept, although code that their command imports has changed."""


@dataclass(frozen=True, kw_only=True)
class Reporting(Writing):
    """For a command that writes neither a model nor data to train on."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    preset: str | None = None
    """The name of a file in presets/, such as tiny, or a TOML file of your own. Flags override it."""


@dataclass(frozen=True, kw_only=True)
class Computing:
    dtype: Precision = "auto"
    """The precision of matrix products. auto is bf16 where the hardware has it, and else fp32."""
    compile: bool = False
    """Run the model's blocks through torch.compile."""


@dataclass(frozen=True, kw_only=True)
class Sampling(Computing):
    k: int = 1
    """Replies for each prompt."""
    temperature: float = 0.7
    """0 is greedy."""
    top_p: float = 1.0
    """Draw from the fewest tokens that hold this much probability."""
    top_k: int = 0
    """Draw from this many of the likeliest tokens; 0 means all."""
    max_new_tokens: int = 16384
    """A reply is cut off here, or at the model's context limit."""
    think_budget: int | None = None
    """After this many tokens of thought, close it and let the answer follow. Both count towards --max-new-tokens."""
    answer_prefix: str | None = None
    """Write this at the start of every answer, as a JSON schema or a grammar would. It counts as part of the reply."""
    max_batch: int = 256
    """Sequences decoded at once on each rank."""
    cache_tokens: int | None = None
    """Size of each rank's KV cache, never less than one whole sequence. Default: what memory allows."""
    kv_cache: Literal["same", "fp8"] = "same"
    """The precision of cached keys and values. fp8 halves a GPU's cache, and changes the replies a little.
    It needs an Ada or newer GPU, such as an RTX 4090 or an H100."""
    seed: int = 0
    """Decides every random draw."""

    def __post_init__(self) -> None:
        require_positive(self, "k", "top_p", "max_new_tokens", "think_budget", "max_batch", "cache_tokens")
        require((self.think_budget or 0) < self.max_new_tokens, "--think-budget must be less than --max-new-tokens")
        require(self.temperature >= 0 and self.top_k >= 0, "--temperature and --top-k cannot be negative")
        require(self.top_p <= 1, "--top-p cannot be more than 1")
        if self.kv_cache == "fp8":
            from runtime.device import has_fp8  # which imports torch

            require(has_fp8(), "--kv-cache fp8 needs an Ada or newer GPU, and this one is Ampere: leave the flag out")

    def sampling(self, k: int) -> "Sampling":
        """A command's sampling flags alone, with another k."""
        return replace(Sampling(**{field.name: getattr(self, field.name) for field in fields(Sampling)}), k=k)
