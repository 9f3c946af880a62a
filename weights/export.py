"""The one writer of Hugging Face folders, for trained, merged and edited models alike."""

import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runtime.files import write_json
from runtime.log import UserError, progress
from text.template import Chat
from weights.architecture import Json
from weights.checkpoint import EMBEDDING, INDEX, TOKENIZER, Checkpoint, read_json

SHARD_BYTES = 5 * 10**9
SIDE_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")  # which only other programs read


def sampling_defaults(temperature: float) -> Json:
    return {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}


def write_tokenizer(folder: Path, chat: Chat) -> None:
    template = chat.exported_template()
    if chat.folder:
        for name in (*TOKENIZER, *SIDE_FILES):
            if (chat.folder / name).exists():
                shutil.copyfile(chat.folder / name, folder / name)
        if template != chat.template:
            (folder / "chat_template.jinja").write_text(str(template), encoding="utf-8")
            settings = read_json(folder / "tokenizer_config.json")
            if isinstance(settings.get("chat_template"), str):  # some programs read only this copy
                write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
        return
    (folder / "tokenizer.json").write_text(chat.tokenizer.to_str(pretty=True), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class that takes tokenizer.json as it is
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": template,
    }
    write_json(folder / "tokenizer_config.json", settings | chat.names)


def write(
    folder: Path,
    model: Checkpoint,
    generation: Json,
    card: str,
    make: Callable[[str], Tensor] | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """With `make`, the model's weights only give shapes and dtypes, and each tensor is made when its shard is due."""
    folder.mkdir(parents=True)
    stops = {"eos_token_id": model.chat.stop_ids}
    # SGLang refuses a top_k of 0, transformers one of -1, and transformers reads an absent one as 50.
    every_token = {"top_k": model.config.vocab_size} if generation.get("top_k") == 0 else {}
    dtype = str(model.weights[EMBEDDING].dtype).removeprefix("torch.")
    write_json(folder / "config.json", model.settings | {"torch_dtype": dtype} | stops)
    write_json(folder / "generation_config.json", generation | stops | every_token)
    (folder / "README.md").write_text(card, encoding="utf-8")
    write_tokenizer(folder, model.chat)

    make = make or (lambda name: model.weights[name].clone())  # a file cannot hold views
    plan = huggingface_hub.split_state_dict_into_shards_factory(
        model.weights,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    with progress("write", len(model.weights), "tensors") as bar:
        for file, names in plan.filename_to_tensors.items():
            try:
                save_file({name: make(name) for name in names}, folder / file, {"format": "pt"})
            except SafetensorError as error:
                raise UserError(f"cannot save {file}: {error}") from error
            shutil.copymode(folder / "config.json", folder / file)  # else only its owner could read it
            bar.update(len(names))
    if plan.is_sharded:
        write_json(folder / INDEX, {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename})
