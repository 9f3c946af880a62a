"""The model that is to be edited, as the fit sees it: its states, and its last block."""

from functools import cached_property, partial

from routing import foreign, states
from routing.block import LastBlock
from routing.labels import FEWEST, Labels
from routing.neurons import fit_guard
from routing.probe import Probe
from routing.states import Reader, Reading, States
from runtime.log import require
from sample import Sampler
from weights.architecture import Json, is_ours, model_config
from weights.checkpoint import Checkpoint


def require_editable(settings: Json, has_replies: bool) -> None:
    """What can be told before the weights are fetched."""
    if is_ours(settings):
        require(not model_config(settings).num_experts, foreign.NO_PLACE)
        require("mlp" not in model_config(settings).biased, "an MLP with biases is not supported: use dpo_tr.py")
    else:
        require(has_replies, f"we cannot sample from this {settings.get('model_type')}: serve it, and give --url")


class Original:
    def __init__(self, source: Checkpoint, dtype: str) -> None:
        self.source, self.dtype = source, dtype

    @cached_property
    def loaded(self) -> tuple[Reader, LastBlock]:
        if not is_ours(self.source.settings):
            return foreign.load(self.source, self.dtype)
        return partial(states.read_states, Sampler(self.source, self.dtype).model.model), LastBlock.of(self.source)

    def readings(self, labels: Labels) -> tuple[Reading, Reading, States, Probe | None]:
        """The states to fit to, those to check on, the switch of each of the user's prompts, and the guard."""
        read = partial(states.fitted_and_unseen, self.loaded[0], self.source.chat, self.source.context)
        fitted, unseen = read(states.sampled_replies(labels.groups), 3500)
        familiar = (fitted + unseen).at_switch
        if len(invented := states.invented_replies(labels.rows)) >= FEWEST:
            strange, unseen_strange = read(invented, 1500)
            if guard := fit_guard(familiar, (strange + unseen_strange).at_switch, (fitted + strange).others):
                return fitted + strange, unseen + unseen_strange, familiar, guard
        return fitted, unseen, familiar, None
