"""The model that a user names: a folder or a Hub repository, its small files and its weights."""

import fnmatch
import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from megatrain_tiered.errors import ModelError
from megatrain_tiered.interchange.lazy import LazyTensor
from megatrain_tiered.interchange.tensor_files import read_pickled, read_safetensors
from megatrain_tiered.model.skeleton import first_line

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_COMPANIONS = (
    "generation_config.json", "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "*.model", "*.tiktoken", "tekken.json", "chat_template.*", "additional_chat_templates/*.jinja",
    "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip
_EDITED = ("generation_config.json", "tokenizer_config.json")  # by export, which is too late to find them broken


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({first_line(error)}). Correct it, or download it again."
        ) from error


class Source:
    """From the Hub, the weights are fetched only when asked for, so a model can be refused before that."""

    def __init__(self, name: str | os.PathLike[str], *, revision: str | None) -> None:
        self.name = os.fspath(name)
        self._on_hub = not Path(name).exists()
        if self._on_hub:
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
                raise ModelError(f"{self.name} does not exist. Give a model's folder, or a Hub name like org/model.")
            path = self._download(["config.json", "*.py", *_COMPANIONS], revision)
        else:
            path = Path(name)
        self.folder, self.config_path = (path, path / "config.json") if path.is_dir() else (path.parent, path)
        if not self.config_path.is_file() or self.config_path.suffix != ".json":
            raise ModelError(
                f"{self.name} has no config.json, so it is no transformers model. "
                "Give the folder that save_pretrained wrote."
            )

    def companions(self) -> list[str]:
        """The files that belong with the weights, besides the config: tokenizer, chat template, licence."""
        found = [*self.folder.glob("*"), *self.folder.glob("additional_chat_templates/*")]
        names = sorted(path.relative_to(self.folder).as_posix() for path in found if path.is_file())
        documents = [_json_object(self.config_path), *(_json_object(self.folder / n) for n in _EDITED if n in names)]
        # Code is copied, never run, if a config names it.
        patterns = (*_COMPANIONS, *["*.py"] * any("auto_map" in document for document in documents))
        return [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]

    def tensors(self) -> dict[str, LazyTensor]:
        for entry in _WEIGHTS:
            self._fetch([entry])
            if (self.folder / entry).is_file():
                break
        else:
            raise ModelError(
                f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}. "
                "Download them, or pass --random-init to start from random weights."
            )
        shards = self._shards(self.folder / entry) if entry.endswith(".json") else [entry]
        self._fetch(shards)
        tensors: dict[str, LazyTensor] = {}
        for shard in shards:
            path = self.folder / shard
            if not path.is_file():
                raise ModelError(f"{path} is missing, though {entry} lists it. Download the model again.")
            tensors |= read_safetensors(path) if "safetensors" in entry else read_pickled(path)
        return tensors

    @staticmethod
    def _shards(index: Path) -> list[str]:
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            outside = [shard for shard in shards if Path(shard).is_absolute() or ".." in Path(shard).parts]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{index} is no shard index ({first_line(error)}). Download the model again.") from error
        if outside:
            raise ModelError(f"{index} names {outside[0]!r}, which is outside the model's folder.")
        return shards

    def _fetch(self, names: list[str]) -> None:
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._download(names, revision=self.folder.name)  # a snapshot is named for its commit

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the Hub's client raises its own errors and those of its HTTP library
            raise ModelError(
                f"{self.name} is not a folder here, and could not be fetched from the Hub ({first_line(error)}). "
                "Check the name and the connection; a gated model needs `hf auth login`."
            ) from error
