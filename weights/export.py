"""The one writer of Hugging Face folders, for trained, merged and edited models alike."""

import shutil
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runtime.files import write_json
from runtime.log import UserError, progress, say
from text.template import Chat
from weights.architecture import Json, is_ours, text_part
from weights.checkpoint import EMBEDDING, INDEX, TOKENIZER, Checkpoint, read_json

SHARD_BYTES = 5 * 10**9
# What an export takes from its source. The folder may hold anything else, such as a request log.
MODELS = ["config.json", "generation_config.json", "*processor_config.json", "licen[cs]e*", "notice*", "use_policy*"]
MODELS += ["copying*", "modeling_*.py", "configuration_*.py", "tokenization_*.py"]
MODELS += ["vocab.json", "vocab.txt", "merges.txt"]
TOKENIZERS = [*TOKENIZER, "tokenizer.model", "*.tiktoken", "added_tokens.json", "chat_template.json"]
TOKENIZERS += ["additional_chat_templates/*.jinja"]
REPLACED = ["readme.md", ".*", "merge.json", "*.index.json", "*.safetensors", "additional_chat_templates"]  # not missed


def copy_side_files(folder: Path, model: Checkpoint) -> list[str]:
    """The source's licence, configs and so on, and its tokenizer if that has not changed. Names the rest."""
    source, left = model.folder or folder, []
    for file in sorted([*source.iterdir(), *source.glob(TOKENIZERS[-1])]):
        name = str(file.relative_to(source))
        known = [pattern for pattern in MODELS + TOKENIZERS + REPLACED if fnmatch(name.lower(), pattern)]
        if known and file.is_file() and known[0] in MODELS + (TOKENIZERS if model.chat.folder else []):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)
        elif not known:
            left.append(name)
    return left


def generation_settings(model: Checkpoint, temperature: float) -> Json:
    """The source's own, unless it is a base model that draws greedily or says nothing of how to draw."""
    own = read_json(model.folder / "generation_config.json") if model.folder else {}
    if own.get("do_sample") or "temperature" in own:
        return own
    ours = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
    return ours | {name: value for name, value in own.items() if name not in ("do_sample", "max_new_tokens")}


def write_tokenizer(folder: Path, chat: Chat) -> None:
    """One that is just as it was read has been copied already."""
    template = chat.exported_template()
    if chat.folder:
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


def write_adapter(folder: Path, base: Checkpoint, tensors: dict[str, Tensor], alpha: int | None = None) -> None:
    """A LoRA in PEFT's layout, with the tokenizer and template that go with it. Names end in .lora_a and .lora_b.

    With no `alpha`, their product is the change just as it is.
    """
    folder.mkdir(parents=True)
    copy_side_files(folder, base)
    for name in ("config.json", "generation_config.json"):  # else it would pass for a whole model
        (folder / name).unlink(missing_ok=True)
    write_tokenizer(folder, base.chat)
    (folder / "chat_template.jinja").write_text(base.chat.exported_template() or "", encoding="utf-8")  # for a server
    where = str(base.folder) if Path(base.name).is_dir() else base.name  # a run's model lies inside its folder
    ranks = {name.removesuffix(".lora_a"): len(tensor) for name, tensor in tensors.items() if name.endswith(".lora_a")}
    settings: Json = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": where}
    settings |= {"r": max(ranks.values()), "lora_alpha": alpha or max(ranks.values()), "target_modules": list(ranks)}
    write_json(folder / "adapter_config.json", settings)
    peft = {name: name.replace("lora_a", "lora_A.weight").replace("lora_b", "lora_B.weight") for name in tensors}
    named = {f"base_model.model.{peft[name]}": tensor.contiguous() for name, tensor in tensors.items()}
    save(named, folder / "adapter_model.safetensors")


def save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot save {file.name}: {error}") from error
    shutil.copymode(file.with_name("tokenizer.json"), file)  # else only its owner could read it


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
    if left := copy_side_files(folder, model):
        say(f"Not copied from {model.name}: {', '.join(left[:12])}{' and more' if left[12:] else ''}")
    stops = {"eos_token_id": model.chat.stop_ids}
    # SGLang refuses a top_k of 0, transformers one of -1, and transformers reads an absent one as 50.
    every_token = {"top_k": text_part(model.settings)["vocab_size"]} if generation.get("top_k") == 0 else {}
    if is_ours(model.settings):  # another's has been copied as it is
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
            save({name: make(name) for name in names}, folder / file)
            bar.update(len(names))
    if plan.is_sharded:
        write_json(folder / INDEX, {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename})
