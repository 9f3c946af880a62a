"""The flags of every trainer, and those of every trainer that samples its own data."""

from dataclasses import dataclass

from runtime.flags import require_positive
from runtime.log import require
from runtime.settings import Computing, Preset, Sampling, Writing


@dataclass(frozen=True, kw_only=True)
class Training(Preset, Writing, Computing):
    out: str | None = None
    """The run's folder. Default: one in runs/NAME, after the preset or the model."""
    micro_batch_tokens: int = 16384
    """Tokens in one forward pass on one rank; a longer example or pair runs alone. It sets the memory use."""
    lora: int = 0
    """Train adapters of this rank, such as 16, over frozen weights. They are saved, and merged into the model too."""
    activation_checkpointing: bool = True
    """Recompute each block in the backward pass, to save memory."""
    save_every: float = 900
    """Seconds between saves of the state to resume from. SIGTERM and Ctrl-C save it too."""
    tensorboard: bool = False
    """Write the metrics to OUT/tensorboard too."""
    wandb: bool = False
    """Send the settings and metrics to Weights & Biases too, in the project that WANDB_PROJECT names."""

    def __post_init__(self) -> None:
        require_positive(self, "micro_batch_tokens")
        require(self.save_every >= 0 and self.lora >= 0, "--save-every and --lora cannot be negative")

    def default_lr(self, usual: float) -> None:
        """Where no rate is given. Adapters need about ten times the usual one."""
        if not getattr(self, "lr", None):
            object.__setattr__(self, "lr", 10 * usual if self.lora else usual)


@dataclass(frozen=True, kw_only=True)
class Online(Training, Sampling):
    model: str
    """The hybrid model to start from: an SFT run's folder, a Hugging Face folder or a hub id."""
    data: str
    """A prompts file."""
    reward: str | None = None
    """A reward model, exact, math, ifeval, code, choice, file.py:function, or a mix such as math,code,MODEL.
    Default, if no row has a gold answer: the paper's reward model, Nexusflow/Athene-RM-8B."""
    k: int = 4
    """Replies sampled for each prompt."""
    balanced: bool = False
    """Force half of each prompt's replies into each mode, so that neither starves. The switch is still learned."""
    rounds: int = 9
    """A round is one rollout, then one pass of updates over it. Raise it to continue a finished run."""
    prompts_per_round: int = 4400
    """A file with fewer prompts than the run needs is shuffled and used again."""
    lr: float = 0.0
    """Constant learning rate. 0 stands for 1e-6, or ten times that with --lora."""
    clip: float = 0.1
    """Largest gradient norm."""
    keep_every: int = 0
    """Keep the model after every so many rounds, as OUT/model-round-N."""
    held_out: str | None = None
    """A prompts file that is never trained on. Replies to it are saved at the start and after each round."""
    held_out_size: int = 1024
    """At most this many of its prompts are used, the same ones every round."""

    def __post_init__(self) -> None:
        Training.__post_init__(self)
        Sampling.__post_init__(self)
        self.default_lr(1e-6)
        require_positive(self, "rounds", "prompts_per_round", "lr", "clip", "held_out_size")
        require(not self.answer_prefix, "a trainer takes no --answer-prefix: it would learn tokens that it never drew")
        require(self.keep_every >= 0, "--keep-every cannot be negative")
        require(self.k >= 2, "replies are compared with one another, so --k must be at least 2")
        require(self.k % 2 == 0 or not self.balanced, "--balanced needs an even --k")
        require(self.temperature > 0, "replies must differ, so --temperature must be above 0")
