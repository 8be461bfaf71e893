"""--config: the options of a run from a YAML or TOML file."""

import json
import os
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.errors import OptionError
from megatrain_tiered.ranks import launched

DATA_KEYS = ("data", "eval_data")
_MICRO_BATCH, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_TRAINER_MICRO_BATCH = 8  # the default of transformers' TrainingArguments


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice, and reads integers only as decimals: to YAML 1.1, 010 is 8 and 1:30 is 90."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{repeated[0]} is set twice")
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        return int(node.value) if node.value.lstrip("+-").replace("_", "").isdecimal() else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_YAML = partial(yaml.load, Loader=_Loader)
_PARSERS: dict[str, Callable[[str], Any]] = {".yaml": _YAML, ".yml": _YAML, ".toml": tomllib.loads, ".json": json.loads}


def read_config(file: str | os.PathLike[str], *, ranks: int | None = None) -> dict[str, Any]:
    """The file's options, checked, as keyword arguments for `train`. `data` and `eval_data` may be among them.

    A batch size for each device is multiplied by `ranks`, which by default are the launcher's.
    """
    path = Path(file)
    if path.suffix.lower() not in _PARSERS:
        raise OptionError(f"--config {path} must end in .yaml, .yml, .toml or .json.")
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        document = _PARSERS[path.suffix.lower()](text)
    except OSError as error:
        raise OptionError(f"--config {path} cannot be read: {error.strerror}.") from error
    except (ValueError, yaml.YAMLError) as error:
        raise OptionError(f"--config {path} is not valid: {' '.join(str(error).split())}.") from error
    if not isinstance(document, dict | None):
        raise OptionError(f"--config {path} must hold options and their values, such as `learning_rate: 1e-5`.")
    values = {str(key).replace("-", "_"): value for key, value in (document or {}).items()}
    try:
        _map_trainer_batch(values, ranks or (launched() or (0, 1))[1])
        TrainOptions.check({key: value for key, value in values.items() if key not in DATA_KEYS})
        for key in DATA_KEYS:
            paths = values.get(key) or []
            if not all(isinstance(each, str) for each in (paths if isinstance(paths, list) else [paths])):
                raise OptionError(f"{key} is {paths!r}, but must be a path or a list of paths.")
    except OptionError as error:
        raise OptionError(f"In {path}: {error}") from None
    return values


def _map_trainer_batch(values: dict[str, Any], ranks: int) -> None:
    if not values.keys() & {_MICRO_BATCH, _ACCUMULATION}:
        return
    if ours := values.keys() & {"batch_size", "micro_batch_size"}:
        raise OptionError(f"{min(ours)} cannot be set together with {_MICRO_BATCH} or {_ACCUMULATION}.")
    counts = {_MICRO_BATCH: values.pop(_MICRO_BATCH, _TRAINER_MICRO_BATCH), _ACCUMULATION: values.pop(_ACCUMULATION, 1)}
    for key, count in counts.items():
        if type(count) is not int or count < 1:
            raise OptionError(f"{key} is {count!r}, but must be a whole number of 1 or more.")
    micro_batch = counts[_MICRO_BATCH]
    values |= {"micro_batch_size": micro_batch, "batch_size": micro_batch * counts[_ACCUMULATION] * ranks}
