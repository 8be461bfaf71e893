"""The model that a plan is for, from a store or from a config alone. No weight is read or allocated."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatrain_tiered.chunks import MASTER_PLANES
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.interchange.source import Source
from megatrain_tiered.model.attention import BLOCK_SCORES
from megatrain_tiered.model.linear import Embedding, Linear
from megatrain_tiered.model.probe import can_slice, examine
from megatrain_tiered.model.skeleton import build_skeleton, load_config
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import UnitPlan, group_parameters
from megatrain_tiered.planning.work import Work, study
from megatrain_tiered.store import files
from megatrain_tiered.store.layout import Layout, Unit, default_chunk_bytes
from megatrain_tiered.store.store import DESCRIPTION, MODEL, Store
from megatrain_tiered.trainer.inputs import allowed_attention, checked_attention, stored_config


@dataclass(frozen=True, kw_only=True)
class Subject:
    config: Any
    folder: Path  # with the tokenizer
    attention: str
    remote_code: bool
    store: Store | None
    rounding: dict[str, Any]  # of the run that would be resumed

    @classmethod
    def open(cls, source: str | os.PathLike[str], options: TrainOptions) -> "Subject":
        if (Path(source) / DESCRIPTION).is_file():
            return cls._stored(Store.open(source), options)
        with files.explained("read", Path(source)):
            origin = Source(source, revision=None)
            config = load_config(origin.config_path, trust_remote_code=options.trust_remote_code)
        remote = options.trust_remote_code and bool(getattr(config, "auto_map", None))
        attention = allowed_attention(examine(config, remote_code=remote), config, options)
        return cls(
            config=config, folder=origin.folder, attention=attention, remote_code=remote, store=None, rounding={}
        )

    @classmethod
    def _stored(cls, store: Store, options: TrainOptions) -> "Subject":
        config, rounding = stored_config(store, options), {}
        run = Path(options.output_dir or store.path)
        if (run / DESCRIPTION).is_file() and Store.open(run).steps()[1:]:
            with Store.open(run).checkpoint() as checkpoint:
                rounding = checkpoint.run.get("rounding", {})
        return cls(
            config=config,
            folder=store.path / MODEL,
            attention=checked_attention(store, config, options),
            remote_code=bool(store.model["remote_code"]),
            store=store,
            rounding=rounding,
        )

    def study(
        self, dtype: torch.dtype, options: TrainOptions, lengths: Sequence[np.ndarray], *, ranks: int, on_gpu: bool
    ) -> tuple[Layout, Work]:
        """Always on the CPU, where weights that are only read take no memory."""
        model = build_skeleton(self.config, dtype, attention=self.attention, trust_remote_code=self.remote_code)
        staged = StagedModel(model, torch.device("cpu"))
        if self.store:
            layout = self.store.layout
        else:
            units = tuple(Unit.packed(name, tensors) for name, tensors in group_parameters(staged).items())
            layout = Layout(default_chunk_bytes(units), units)
        sliceable = partial(can_slice, self.config, self.attention, self.remote_code)
        work = study(layout, staged, dtype, options, lengths, sliceable=sliceable, ranks=ranks)
        return layout, _as_on_a_gpu(work, staged) if on_gpu else work

    def first_checkpoint_bytes(self, layout: Layout) -> int:
        if self.store:
            with self.store.checkpoint(self.store.steps()[0] if self.store.steps() else None) as checkpoint:
                return sum(layout.used_bytes(chunk) for chunk in checkpoint.checksums if chunk.plane in MASTER_PLANES)
        configs = (self.config, self.config.get_text_config())
        quantised = any(getattr(each, "quantization_config", None) for each in configs)
        wide = self.config.dtype in (torch.float16, torch.float32) and not quantised
        return sum(unit.elements for unit in layout.units) * (4 if wide else 2)


def _as_on_a_gpu(work: Work, staged: StagedModel) -> Work:
    """There, attention runs in larger blocks, and no product's gradient exists apart from its fp32 total."""

    def largest(plans: Sequence[UnitPlan]) -> int:
        tensors = [tensor for plan in plans for tensor in plan.unit.tensors]
        apart = [each for each in tensors if not isinstance(staged.module_of(each.name), Embedding | Linear)]
        return work.scheduler.item_bytes * max((each.elements for each in apart), default=0)

    footprint = replace(
        work.footprint,
        layer_tensor_bytes=largest(work.plans[1:-1]),
        outer_tensor_bytes=largest([work.plans[0], work.plans[-1]]),
        block_scores=BLOCK_SCORES["cuda"],
    )
    return replace(work, footprint=footprint)
