"""The one writer of Hugging Face folders, for trained, merged and edited models alike."""

import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runtime.files import files_in, write_json
from runtime.log import UserError, progress
from text.template import Chat
from weights.architecture import Json, is_ours, text_part
from weights.checkpoint import EMBEDDING, INDEX, TOKENIZER, Checkpoint, read_json

SHARD_BYTES = 5 * 10**9
# What an export does not take from its source: its card, its records, and its weights in any form.
STALE = ["README.md", ".*", "merge.json", "adapter*", "*.index.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.h5"]
STALE += ["*.ckpt", "*.gguf", "*.onnx*", "*.msgpack", "*.ot", "*.npz", "*.pkl", "*.tflite", "*.mlpackage", "*.nemo"]
OLD_TOKENIZER = (*TOKENIZER, "tokenizer.model", "added_tokens.json", "chat_template.json", "additional_chat_templates")


def copy_side_files(folder: Path, model: Checkpoint) -> None:
    """All else that the source has, such as its licence, but no other model, and no tokenizer that has changed."""
    stale = shutil.ignore_patterns(*STALE, *(() if model.chat.folder else OLD_TOKENIZER))
    for file in files_in(model.folder) if model.folder else ():
        name = file.relative_to(str(model.folder))
        in_other_model = any(any(parent.glob("config.json")) for parent in file.parents[: len(name.parts) - 1])
        is_large = file.stat().st_size > 100 << 20 and file.name not in TOKENIZER  # and so weights by another name
        if not (stale("", list(name.parts)) or in_other_model or is_large):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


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
    copy_side_files(folder, model)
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
