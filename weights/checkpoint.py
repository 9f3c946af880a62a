"""Hugging Face folders and hub ids, to models. export.py goes the other way.

A Checkpoint's weights are memory-mapped, so reading one is cheap, and `load` copies them a tensor
at a time into a model that may already be sharded. A Checkpoint and a saved folder have a tensor
for each expert, as on the hub. Only a model stacks them.
"""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TypeVar

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import AddedToken, Tokenizer
from torch import Tensor, nn

from model import ModelConfig
from ops.shards import fill
from runtime.files import digest, fingerprint
from runtime.log import UserError, require
from text.template import Chat
from weights.architecture import Json, is_ours, model_config, text_part, version_4

Module = TypeVar("Module", bound=nn.Module)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
SIDE_FILES = ("*.txt", "*.model", "*.tiktoken", "*.py", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "COPYING*")
ORIGINAL = "give the Hugging Face model that it was made from. switch.py --url can still sample from its server"
STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # what each holds of an expert


@dataclass(frozen=True)
class Checkpoint:
    name: str
    settings: Json  # config.json, with the keys of transformers 4, which version 5 and vLLM also read
    chat: Chat
    weights: dict[str, Tensor]
    has_new_rows: bool = False  # in the embedding, for control tokens that it has yet to learn
    folder: Path | None = None  # that it was read from

    @property
    def config(self) -> ModelConfig:
        return model_config(self.settings)

    @property
    def context(self) -> int:
        return self.config.context if is_ours(self.settings) else text_part(self.settings)["max_position_embeddings"]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Whatever is wrong with a model's files becomes one line that names the model."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{name}: the setting {error} is missing") from error
    except SafetensorError as error:
        raise UserError(f"{name}: a weights file is damaged or half downloaded ({error})") from error
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


def read_settings(name: str, foreign: bool = False) -> Json:
    """Its config.json, before any weights are fetched. Unless it may be `foreign`, model.py must be able to run it."""
    with naming(name):
        is_gguf = re.search(r"(?i)[.-]gguf(:\w+)?$", name) and not Path(name).is_dir()
        require(not is_gguf, f"this is a GGUF model: {ORIGINAL}")
        folder = locate(name, ["*.json", "*.jinja"])
        if not (folder / "config.json").is_file():
            require(not any(folder.glob("*.gguf")), f"this is a GGUF model: {ORIGINAL}")
            adapter = "this is a LoRA adapter, not a whole model: merge it into its base model first"
            raise UserError(adapter if (folder / "adapter_config.json").exists() else "no config.json")
        settings = read_json(folder / "config.json")
        quantised = settings.get("quantization_config") or settings.get("quantization")
        require(not quantised, f"this model is quantised (it has a quantization_config): {ORIGINAL}")
        if foreign and not is_ours(settings):
            return settings
        model_config(version_4(settings))
        return version_4(settings)


def fetch(name: str, foreign: bool = False) -> Path:
    """The folder with all of a model's files, for a Hugging Face folder, a training run's folder or a hub id."""
    read_settings(name, foreign)
    with naming(name):
        folder = locate(name, [SINGLE])  # which comes before any index
        folder = locate(name, weight_files(folder))
        for file in weight_files(folder):
            cause = "the download is incomplete, or the weights are pickled, which we never read"
            require((folder / file).is_file(), f"no {file}: {cause}")
        if not Path(name).expanduser().is_dir():  # an export keeps these, but none is needed to run the model
            with suppress(UserError):
                download(name, SIDE_FILES)
        return folder


def read(name: str, now: datetime | None = None, foreign: bool = False) -> Checkpoint:
    """`now` is the time that its template sees. A foreign model's tensors stay just as its files have them."""
    folder, settings = fetch(name, foreign), read_settings(name, foreign)
    with naming(name):
        chat = read_chat(folder, text_part(settings))
        chat.now = now or chat.now
        rows = text_part(settings)["vocab_size"]
        require(chat.vocab_size <= rows, "the tokenizer has more tokens than the model has rows")
        weights = {key: tensor for file in weight_files(folder) for key, tensor in load_file(folder / file).items()}
    if not is_ours(settings):
        return Checkpoint(name, settings, chat, weights, folder=folder)
    if model_config(settings).tie_word_embeddings and HEAD in weights:  # transformers ties no head that has its own
        if torch.equal(weights.setdefault(EMBEDDING, weights[HEAD]), weights[HEAD]):
            del weights[HEAD]
        else:
            settings["tie_word_embeddings"] = False
    weights = {key: value for key, value in weights.items() if "rotary_emb" not in key}
    return Checkpoint(name, settings, chat, per_expert(weights), folder=folder)


def digests(name: str, foreign: bool = False) -> dict[str, str]:
    """The SHA-256 of each file that makes this model what it is."""
    folder = fetch(name, foreign)
    names = ["config.json", "generation_config.json", *TOKENIZER, *weight_files(folder)]
    paths = [folder / name for name in names if (folder / name).exists()]
    with ThreadPoolExecutor() as pool:
        return dict(zip((path.name for path in paths), pool.map(digest, paths), strict=True))


def identify(name: str, foreign: bool = False) -> str:
    return fingerprint(digests(name, foreign))


def per_expert(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same weights under the hub's names: stacked experts become views, in the order of their rows."""
    views = {}
    for name, tensor in weights.items():
        module, _, kind = name.rpartition(".")
        if parts := STACKED.get(kind):
            for number, expert in enumerate(tensor):
                for part, view in zip(parts, expert.tensor_split(len(parts)), strict=True):
                    views[f"{module}.{number}.{part}.weight"] = view
        else:
            views[name] = tensor
    return views


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a single file comes before an index, which may be left from an earlier save."""
    index = {} if (folder / SINGLE).is_file() else read_json(folder / INDEX)
    return sorted(set(index["weight_map"].values())) if index else [SINGLE]


def locate(name: str, files: list[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        require((path / "model").is_dir() or not (path / "metrics.jsonl").exists(), "this run has not finished")
        return path / "model" if (path / "model").is_dir() else path
    runs = ", ".join(sorted(str(model.parent) for model in path.parent.glob("*/model")))
    hint = f"runs beside it: {runs}" if runs else "a hub id looks like owner/name"
    require(name.count("/") == 1 and not path.parent.is_dir(), f"no such folder ({hint})")
    return download(name, tuple(files))


@cache
def download(name: str, files: tuple[str, ...]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # the HTTP library's own errors come through too
        raise UserError(f"no such folder, and the hub failed (HF_HUB_OFFLINE=1 uses its cache): {error}") from error


def read_json(path: Path) -> Json:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path.name} is not valid JSON: {error}") from error


def configured_stops(folder: Path, settings: Json) -> list[int | None]:
    listed = (source.get("eos_token_id") for source in (read_json(folder / "generation_config.json"), settings))
    return [id for ids in listed for id in (ids if isinstance(ids, list) else [ids])]


def read_chat(folder: Path, settings: Json) -> Chat:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing more specific
        raise UserError(f"cannot read tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    extras = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")

    # Qwen3-Base lists its last four tokens, the think tags among them, only in tokenizer_config.json.
    for id, token in sorted((int(id), token) for id, token in extras.get("added_tokens_decoder", {}).items()):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([AddedToken(**token)])
        require(tokenizer.token_to_id(token["content"]) == id, f"the tokenizer's files disagree on {token['content']}")

    named = extras | (extras["extra_special_tokens"] if isinstance(extras.get("extra_special_tokens"), dict) else {})
    texts = {key: token.get("content") if isinstance(token, dict) else token for key, token in named.items()}
    names = {key: text for key, text in texts.items() if key.endswith("_token") and text and isinstance(text, str)}
    stop_ids = [tokenizer.token_to_id(names.get("eos_token", "")), *configured_stops(folder, settings)]

    template = extras.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    return Chat(tokenizer, template, names, [id for id in dict.fromkeys(stop_ids) if id is not None], folder)


def reader(source: Checkpoint, model: nn.Module) -> Callable[[str], Tensor]:
    """Gives each of the model's parameters by name. The model must have exactly the checkpoint's tensors."""
    parameters = dict(model.named_parameters())
    parts = {name: per_expert({name: torch.empty(p.shape, device="meta")}) for name, p in parameters.items()}
    shapes = {name: view.shape for views in parts.values() for name, view in views.items()}
    for name in sorted(shapes.keys() | source.weights.keys()):
        require(name in source.weights, f"{source.name} has no tensor {name}")
        require(name in shapes, f"{source.name} has a tensor that this model does not use: {name}")
        found = source.weights[name].shape
        require(found == shapes[name], f"{source.name}: {name} has shape {list(found)}, not {list(shapes[name])}")

    def tensor_of(name: str) -> Tensor:
        if name in source.weights:
            return source.weights[name]
        return torch.cat([source.weights[part] for part in parts[name]]).view(parameters[name].shape)

    return tensor_of


def load(model: Module, source: Checkpoint, device: torch.device) -> Module:
    """Fill a model that was built on the meta device, and may be sharded."""
    tensor_of = reader(source, model)
    for name, parameter in model.to_empty(device=device).named_parameters():
        fill(parameter, tensor_of(name))
    return model
