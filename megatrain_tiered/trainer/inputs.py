"""What the data layer needs to know of a store's model, for training and for previews alike."""

import os
from pathlib import Path
from typing import Any

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.dataset import DataSource, ModelText
from megatrain_tiered.data.preview import Preview, preview_rows
from megatrain_tiered.errors import OptionError
from megatrain_tiered.model.skeleton import load_config
from megatrain_tiered.store.store import Store

_DEFAULT_LENGTH = 2048


def model_text(folder: Path, config: Any, options: TrainOptions) -> ModelText:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    length = options.max_length or min(_DEFAULT_LENGTH, limit or _DEFAULT_LENGTH)
    if limit and length > limit and not getattr(text, "rope_parameters", None):  # rotary positions have no table
        raise OptionError(f"--max-length is {length}, but this model has only {limit} positions. Lower it to {limit}.")
    return ModelText(folder, text.vocab_size, length)


def preview(store: str | os.PathLike[str], data: DataSource, *, limit: int | None = None, **options: Any) -> Preview:
    """Iterates over the first `limit` sequences, or all of them, as `train` would get them with these options."""
    settings, folder = TrainOptions.from_mapping(options), Store.open(store).model_folder()
    config = load_config(folder, trust_remote_code=settings.trust_remote_code)
    return preview_rows(data, model_text(folder, config, settings), settings, limit)
