"""The benchmark's counts, floor and timeline, against values worked out by hand and against transformers."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import figures, timeline
from benchmarks.speed.cases import CASES, ROWS, chosen
from benchmarks.speed.floor import (
    LayerSeconds,
    Rooms,
    fewest_bytes,
    fewest_lean_bytes,
    fewest_lora_bytes,
    floor_seconds,
)
from benchmarks.speed.peers.common import build_model
from benchmarks.speed.peers.pytorch import clip_on_cpu
from benchmarks.speed.steps import Duration
from benchmarks.speed.workloads import WORKLOADS, Model, Workload
from megatrain_tiered.common.counters import COMPUTE, DISK_WAIT, DOWNLOAD, EXCHANGE, UPDATE, Interval
from megatrain_tiered.common.quantities import GIB
from megatrain_tiered.sizing.speeds import Speeds

# 24 + 36 parameters in each of 3 layers, and 10 in the embedding and in the head: 200. A hidden state has 40 bytes.
SMALL = Model(model_type="qwen2", hidden=2, intermediate=6, heads=2, kv_heads=1, head_width=2, layers=3, vocabulary=5)
STEP = Workload("small", SMALL, sequences=2, length=5)
SPEEDS = Speeds(
    disk_bytes_per_second=100,
    copy_bytes_per_second=1000,
    duplex_bytes_per_second=1300,
    memory_bytes_per_second=1,
    matrix_flops=600,
    attention_flops=1,
)


@pytest.mark.parametrize("name", ["32k", "14b", "72b", "123b", "gpt-oss"])
def test_parameters_are_those_of_the_model_that_transformers_builds(name):
    with torch.device("meta"):
        model = build_model(WORKLOADS[name].model, torch.bfloat16, attn_implementation="eager")
    built = sum(parameter.numel() for parameter in model.parameters())
    assert WORKLOADS[name].model.parameters == pytest.approx(built, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "billions"),
    [
        ("7b", {}, 7.6),
        ("14b-full-vocabulary", {"layers": 48}, 14.8),
        ("72b", {"layers": 80}, 72.7),
        ("123b", {"layers": 88}, 122.6),
        ("gpt-oss", {"layers": 36, "vocabulary": 201088}, 116.8),
    ],
)
def test_the_widths_at_full_depth_are_the_real_models(name, changes, billions):
    assert round(replace(WORKLOADS[name].model, **changes).parameters / 1e9, 1) == billions


def test_model_flops_are_torchs_count_with_half_of_its_attention():
    workload = WORKLOADS["32k"].tiny()
    model = build_model(workload.model, torch.float32, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.from_numpy(workload.rows())).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    linear = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert workload.layer_flops + workload.head_flops == linear
    assert workload.model_flops == pytest.approx(linear + counts[torch.ops.aten.bmm] / 2, rel=1e-4)  # rotary angles


def test_a_sparse_layer_counts_its_active_experts_and_its_window():
    workload = replace(STEP, model=replace(SMALL, layers=2, experts=4, active_experts=2, window=2))
    assert workload.model.layer_parameters == 24 + 4 * 36 + 8
    assert workload.layer_flops == 6 * 2 * (24 + 2 * 36 + 8) * 10
    assert workload.model_flops == workload.layer_flops + 600 + 12 * 2 * (12.5 + 8) * 4


@pytest.mark.parametrize(
    ("activations", "room", "forward", "backward"),
    [
        (0, 0, (1400, 1200), (200, 200)),  # 30 bytes a parameter
        (0, 100, (1300, 1100), (100, 200)),  # half of the weights
        (0, 700, (700, 500), (0, 200)),  # the weights, and half of the rest of the state
        (0, 1300, (100, 0), (0, 100)),  # the state, and half of the gradient
        (0, 1400, (0, 0), (0, 0)),
        (50, 0, (1400, 1250), (250, 200)),
        (50, 50, (1350, 1200), (200, 150)),  # activations and gradients take turns
        (500, 1400, (0, 300), (300, 0)),
    ],
)
def test_the_fewest_bytes_of_100_parameters(activations, room, forward, backward):
    assert fewest_bytes(100, activations, room) == (forward, backward)


@pytest.mark.parametrize(
    ("rooms", "layer", "seconds"),
    [
        (Rooms(0, 0), LayerSeconds(0, 0), (5280 + 880) / 100),  # the disk, with 80 bytes of activations
        (Rooms(0, 0, gpu_activations=80), LayerSeconds(0, 0), 60),
        (Rooms(0, 0, gpu_activations=80), LayerSeconds(0.1, 0.3), 52 + 9 + 1),  # the head's 600 operations take 1 s
        (Rooms(2800, 0, gpu_activations=80), LayerSeconds(0.1, 0.3), 5200 / 1300 + 10),  # PCIe both ways
        (Rooms(2800, 2400), LayerSeconds(0, 0.3), 400 / 1000 + 10),  # PCIe one way: 320 of gradient, 80 of moments
        (Rooms(0, 2800), LayerSeconds(0.1, 0.3), 3 + 10),
    ],
)
def test_the_floor_takes_the_slowest_resource_of_each_pass(rooms, layer, seconds):
    assert floor_seconds(STEP, rooms, layer, SPEEDS) == pytest.approx(seconds)


def test_the_floors_room_comes_from_the_caps_and_not_from_what_the_trainer_made_of_them():
    machine = {"cache_bytes": GIB, "runtime_bytes": GIB, "gpu_bytes": 100 * GIB}
    buffers = 8 * 233_046_016 + 2 * 2 * 32768 * 3584
    assert figures.rooms(CASES["8GiB-32k"], **machine) == (7 * GIB, 0, 100 * GIB - buffers)
    assert figures.rooms(CASES["32GiB-gpu-32k"], **machine) == (31 * GIB, 24 * GIB - buffers, 0)
    assert figures.rooms(CASES["8GiB-32k"].tuned({"gpu_tier": "off", "cache_size": "2GiB"}), **machine) == (
        2 * GIB,
        0,
        0,
    )


def test_the_layers_time_has_their_waits_and_updates_but_not_the_heads():
    intervals = [
        Interval("disk_0", "read layer-000 weight", 0, 1),
        Interval("disk_1", "read head weight", 0, 1),
        Interval("disk_0", "write head gradient", 19, 23),  # past the step's end
        Interval("disk_1", "write layer-000 gradient", 17, 19.5),
        Interval(EXCHANGE, "layer-000", 3, 4),
        Interval(UPDATE, "embedding", 0, 2),
        Interval(DISK_WAIT, "layer-000 weight", 2, 3),  # the layers' time starts
        Interval(COMPUTE, "embedding", 3, 3.5),
        Interval(COMPUTE, "layer-000", 4, 6),
        Interval(COMPUTE, "head", 7, 9),  # with the wait before it, 4 s that are not theirs
        Interval(COMPUTE, "head gradient", 9, 10),
        Interval(COMPUTE, "layer-000 backward", 11, 15),
        Interval(DOWNLOAD, "layer-000 gradient", 15, 16),  # and ends
        Interval(DOWNLOAD, "embedding gradient", 16, 20),
    ]
    assert timeline.layer_seconds(intervals) == 10
    assert timeline.layer_request_share(intervals) == 0.5
    assert timeline.disk_busy_share(intervals) == 4 / 20


def test_a_layer_is_not_charged_for_standing_still_while_the_head_arrives():
    intervals = [
        Interval(COMPUTE, "layer-000", 0, 2),
        Interval(DISK_WAIT, "head weight", 1, 5),  # 3 of these, since the layer computes in the first
        Interval(COMPUTE, "layer-000", 5, 7),
        Interval(DISK_WAIT, "head exp_avg", 6, 9),  # the last 2 go with the head's compute
        Interval(COMPUTE, "head", 9, 10),
        Interval(DISK_WAIT, "layer-000 weight", 10, 11),
        Interval(DISK_WAIT, "head gradient", 11, 12),  # it is the layer that needs the room
        Interval(COMPUTE, "layer-000 backward", 12, 16),
    ]
    assert (timeline.head_wait_seconds(intervals), timeline.layer_seconds(intervals)) == (3, 10)


def test_timing_goes_on_until_there_are_enough_seconds_or_steps():
    steps = [{"seconds": 3}] * 4
    assert [Duration(8, 5).is_over(steps[:count]) for count in range(5)] == [False, False, False, True, True]
    assert [Duration(0, 5).is_over(steps[:count]) for count in range(2)] == [False, True]
    assert [Duration(99, 2).is_over(steps[:count]) for count in range(3)] == [False, False, True]


def test_a_case_needs_the_disk_if_either_cap_is_too_small():
    assert [CASES[name].needs_disk for name in ("16GiB-32k", "32GiB-32k", "infinity-32k")] == [True, False, False]
    assert CASES["32GiB-32k"].tuned({"cache_size": "2GiB"}).needs_disk


def test_rows_share_their_peer_and_keep_a_models_cases_together():
    names = [case.name for case in chosen(["vs-infinity-gpu", "small-gpu", "vs-infinity-32k"])]
    assert names == ["infinity-32k", "3.5GiB-gpu-32k", "3.5GiB-32k", "small-gpu"]
    assert {name for row in ROWS.values() for each in row for name in (each.case, *each.against)} <= CASES.keys()


@pytest.mark.parametrize("most_norm", [1.0, 1000.0])
def test_fsdp2_clips_as_torch_does(most_norm):
    parameters = [torch.nn.Parameter(torch.empty(shape)) for shape in ((7, 5), (9,))]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    gradients = [parameter.grad.clone() for parameter in parameters]
    clip_on_cpu(gradients, most_norm)
    torch.nn.utils.clip_grad_norm_(parameters, most_norm)
    torch.testing.assert_close(gradients, [parameter.grad for parameter in parameters])


@pytest.mark.parametrize(
    ("room", "forward", "backward"),
    [(0, (6400, 50), (16150, 16100)), (7400, (0, 50), (8750, 8700)), (16150, (0, 0), (0, 0))],
)
def test_the_fewest_bytes_of_3200_lean_parameters(room, forward, backward):
    assert fewest_lean_bytes(3200, 50, room) == (forward, backward)


@pytest.mark.parametrize(
    ("activations", "room", "expected"),
    [
        (30, 60, ((40, 0), (70, 0))),  # the base borrows the activations' room for forward
        (80, 60, ((40, 20), (120, 0))),  # spilling beats a second pass
        (80, 120, ((0, 0), (0, 0))),  # four passes fit beside the whole base
    ],
)
def test_the_fewest_bytes_under_lora(activations, room, expected):
    assert fewest_lora_bytes(100, activations, room) == expected
