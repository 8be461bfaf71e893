"""What a run needs before its engine is built: the model's config and the data, checked against the earlier run."""

import dataclasses
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatrain_tiered.common import hardware
from megatrain_tiered.common.progress import Progress
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data import token_cache
from megatrain_tiered.data.dataset import Dataset, DataSource, Sequences, load_dataset, split_off
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.errors import DataError
from megatrain_tiered.interchange.peft_files import SavedAdapter
from megatrain_tiered.model.probe import Verdict
from megatrain_tiered.store.adapter import Adapter
from megatrain_tiered.store.writer import Writer
from megatrain_tiered.trainer import record as records
from megatrain_tiered.trainer.adapting import new_adapter
from megatrain_tiered.trainer.agreement import check_same_data
from megatrain_tiered.trainer.inputs import model_text, note_length_dependence, stored_config, stored_verdict

logger = logging.getLogger(__name__)

TOKENS = "tokens"


@dataclasses.dataclass(frozen=True)
class Inputs:
    config: Any
    verdict: Verdict
    datasets: list[Sequences]  # for training, then for evaluation
    total_steps: int
    adapter: Adapter | None = None
    adapter_start: SavedAdapter | None = None  # the values of --init-adapter, for a run that begins
    caches: list[Dataset] = dataclasses.field(default_factory=list)  # that `datasets` are all or part of


def load_inputs(
    stack: ExitStack,
    writer: Writer,
    options: TrainOptions,
    ranks: Ranks,
    data: DataSource,
    eval_data: DataSource | None,
    progress: Progress,
) -> Inputs:
    store, step, earlier = writer.store, writer.checkpoint.step, writer.checkpoint.run
    records.check_shape(writer.checkpoint)
    if step:
        records.check_options(store.path, writer.checkpoint, options)
    config = stored_config(store, options)
    verdict = stored_verdict(store, config, options)
    adapter, start = writer.checkpoint.adapter, None
    if not step:
        remote_code = bool(store.model["remote_code"])
        adapter, start = new_adapter(
            store.layout, config, options, attention=verdict.attention, remote_code=remote_code
        )
    if start:
        start.check_base(writer.checkpoint)
    model, datasets = model_text(store, config, options), []
    for name, flag, source in (("training", "--data", data), ("evaluation", "--eval-data", eval_data)):
        check_same_data(ranks, flag, source)
        if source is not None:
            folder = store.path / TOKENS / name
            if ranks.leads:
                workers = hardware.tokenising_workers(options.host_memory)
                dataset = load_dataset(source, model, options, folder, progress, workers=workers)
                datasets.append(stack.enter_context(dataset))
                logger.info("Data for %s: %s", name, datasets[-1].summary.describe())
            cache = ranks.gather(datasets[-1].folder.name if ranks.leads else "")[0]
            if not ranks.leads:
                datasets.append(stack.enter_context(_mapped(folder / cache)))
    if step:
        records.check_data(store.path, step, earlier, options, datasets[0])
    if ranks.leads:
        note_length_dependence(config, datasets[0].longest_answer or int(datasets[0].lengths.max()))
    if len({bool(each.longest_answer) for each in datasets}) > 1:
        raise DataError("Only one of --data and --eval-data has pairs of chosen and rejected. Give both the same kind.")
    used: list[Sequences] = [*datasets]
    used = split_off(datasets[0], options.eval_split, options.seed) if options.eval_split else used
    if options.eval_split and ranks.leads:
        logger.info("%s of those sequences are held out for evaluation.", f"{len(used[1]):,}")
    return Inputs(config, verdict, used, options.total_steps(len(used[0])), adapter, start, datasets)


def _mapped(cache: Path) -> Dataset:
    """Open the token cache that rank 0 has made."""
    manifest = token_cache.verified_manifest(cache, cache.name.removeprefix("tokens-"))
    if manifest is None:
        raise DataError(f"The token cache {cache} is not here as rank 0 wrote it. Check the shared file system.")
    return Dataset(cache, manifest)
