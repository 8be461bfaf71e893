"""What a run would choose on GPUs of several sizes, at real widths."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from megatrain_tiered.common.quantities import GIB, MIB
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.errors import BudgetError
from megatrain_tiered.model.attention import STREAMED
from megatrain_tiered.model.skeleton import build_skeleton
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import group_parameters
from megatrain_tiered.sizing.budget import HostBudget
from megatrain_tiered.sizing.choices import Resources, plan_batches
from megatrain_tiered.sizing.compile_choice import GPU_RUNTIME_BYTES, lack_of_room
from megatrain_tiered.sizing.placement import place
from megatrain_tiered.sizing.workload import measure_workload
from megatrain_tiered.store.layout import Layout, Unit

WIDTH_14B = {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40, "num_key_value_heads": 8}


def workload_of(length, dtype=torch.bfloat16, vocabulary=32000, kind="qwen2", changes=None, **options):
    config = AutoConfig.for_model(kind, **WIDTH_14B | (changes or {}), num_hidden_layers=2, vocab_size=vocabulary)
    staged = StagedModel(build_skeleton(config, dtype, attention=STREAMED), torch.device("cpu"))
    layout = Layout(16 * MIB, tuple(Unit.packed(*each) for each in group_parameters(staged).items()))
    lengths = [np.full(options["batch_size"], length)]
    return measure_workload(
        layout, staged, dtype, TrainOptions(**options), lengths, sliceable=lambda: True, device="cuda"
    )


def resources_of(gpu_bytes):
    host = HostBudget(None, 256 * GIB, None, 16 * MIB)
    return Resources(device="cuda", gpu_bytes=int(gpu_bytes), host=host, resident_bytes=GIB, io="direct", speeds=None)


def test_less_memory_takes_fewer_rows_then_one_then_slices_and_is_then_refused():
    workload, found = workload_of(3000, batch_size=8), []
    with pytest.raises(BudgetError, match="lower --batch-size"):
        for gpu_bytes in range(16 * GIB, 0, -64 * MIB):
            batch_plan = plan_batches(workload, resources_of(gpu_bytes), {})
            found.append((batch_plan.grouping.tokens, batch_plan.layer_slice_tokens))
    assert list(dict.fromkeys(found)) == [(16384, None), (8192, None), (4096, None), (3000, None), (1500, 1500)]


def test_a_resumed_run_cuts_its_work_as_before_on_a_larger_gpu():
    workload = workload_of(8192, batch_size=2)
    first = plan_batches(workload, resources_of(4.5 * GIB), {})
    assert first.layer_slice_tokens and not plan_batches(workload, resources_of(80 * GIB), {}).layer_slice_tokens
    assert plan_batches(workload, resources_of(80 * GIB), first.rounding).rounding == first.rounding


@pytest.mark.parametrize(("dtype", "slice_tokens"), [(torch.bfloat16, 16384), (torch.float32, None)])
def test_long_rows_that_fit_whole_are_sliced_only_on_the_flash_kernel(dtype, slice_tokens):
    assert (
        plan_batches(workload_of(32768, dtype, batch_size=1), resources_of(140 * GIB), {}).layer_slice_tokens
        == slice_tokens
    )


@pytest.mark.parametrize(("dropout", "heads"), [(0.0, 0), (0.1, 40)])
def test_a_window_needs_room_for_scores_only_where_the_flash_kernel_refuses_it(dropout, heads):
    workload = workload_of(
        4096, kind="mistral", changes={"sliding_window": 1024, "attention_dropout": dropout}, batch_size=1
    )
    assert workload.footprint.heads_in_blocks == heads


@pytest.mark.parametrize("gpu_bytes", [8.5 * GIB, 24 * GIB, 140 * GIB])
def test_the_14b_width_with_its_vocabulary_is_placed_within_the_cap(gpu_bytes):
    workload, resources = workload_of(2048, vocabulary=152064, batch_size=32), resources_of(gpu_bytes)
    batch_plan = plan_batches(workload, resources, {})
    assert batch_plan.layer_slice_tokens is None
    assert place(workload, resources, batch_plan).gpu_bytes <= 0.95 * gpu_bytes


@pytest.mark.parametrize(
    ("count", "gpu_gib", "options", "tokens"),
    [
        (64, 140, {}, 65536),
        (64, 38, {}, 32768),
        (32, 140, {}, 32768),
        (8, 140, {}, 16384),
        (64, 140, {"micro_batch_size": 8}, 16384),
    ],
)
def test_many_experts_get_larger_micro_batches_where_there_is_room(count, gpu_gib, options, tokens):
    mixture = {"num_experts": count, "num_experts_per_tok": 2, "moe_intermediate_size": 2048}
    workload = workload_of(2048, kind="qwen3_moe", changes=mixture, batch_size=64, **options)
    first = plan_batches(workload, resources_of(gpu_gib * GIB), {})
    assert (first.grouping.tokens, first.loss_slice_tokens) == (tokens, 8388)
    assert plan_batches(workload, resources_of(280 * GIB), first.rounding).rounding == first.rounding


@pytest.mark.parametrize(
    ("width", "length", "tokens"), [(640, 512, 65536), (1280, 512, 32768), (2560, 512, 16384), (640, 20000, 16384)]
)
def test_so_do_narrow_layers(width, length, tokens):
    workload = workload_of(length, changes={"hidden_size": width, "intermediate_size": 4 * width}, batch_size=128)
    assert plan_batches(workload, resources_of(140 * GIB), {}).grouping.tokens == tokens


@pytest.mark.parametrize(
    ("intermediate", "rows", "length", "tokens"),
    [
        (27648, 32, 2048, 8192),
        (55296, 32, 2048, 4096),
        (55296, 8, 4097, 8192),
        (27648, 33, 2048, 16384),
        (27648, 2, 8193, 16384),
        (13824, 16, 2048, 16384),
    ],
)
def test_wide_layers_get_smaller_ones_in_a_small_step_unless_a_row_would_be_sliced(intermediate, rows, length, tokens):
    workload = workload_of(length, changes={"intermediate_size": intermediate}, batch_size=rows)
    assert plan_batches(workload, resources_of(140 * GIB), {}).grouping.tokens == tokens


def test_room_for_the_compiler_counts_the_kernels_that_cuda_has_yet_to_load():
    workload, early = workload_of(2048, batch_size=8), resources_of(80 * GIB)
    early = replace(early, host=replace(early.host, given_bytes=int(2.5 * GIB)))
    later = replace(early, resident_bytes=GPU_RUNTIME_BYTES)
    assert "not compiled" in lack_of_room(workload, early) == lack_of_room(workload, later)
