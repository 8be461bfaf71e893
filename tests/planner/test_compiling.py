"""With neither flag, a run compiles where that pays."""

import pytest

import megatrain_tiered as mt
from megatrain_tiered.trainer import assembly
from tests.planner.test_plan import H200, config_in
from tests.support import make_store, random_rows


@pytest.mark.parametrize(
    ("options", "compiles"),
    [
        ({}, True),
        ({"max_steps": 1000}, True),
        ({"max_steps": 1000, "cache_size": "1GiB", "gpu_tier": "off"}, True),
        ({"max_steps": 1000, "torch_compile": False}, False),
        ({"max_steps": 1000, "max_length": 64}, True),  # the update alone repays it
        ({"max_steps": 30}, False),
        ({"max_steps": 30, "gpu_model": "RTX4090"}, True),  # whose memory is slower
        ({"max_steps": 30, "torch_compile": True}, True),
        ({"max_steps": 1000, "gpu_model": None, "device": "cpu", "batch_size": 1, "max_length": 64}, False),
    ],
)
def test_the_choice_follows_from_the_run_and_the_device(tmp_path, options, compiles):
    assert mt.plan(config_in(tmp_path), **H200 | options)["torch_compile"] is compiles


@pytest.mark.parametrize("layers", [8, 64])
def test_a_budget_with_no_room_for_the_compiler_is_named_with_one_that_has(tmp_path, layers):
    plan = mt.plan(config_in(tmp_path, num_hidden_layers=layers), **H200 | {"host_memory": "2.5GiB"})
    assert plan["fits"] and not plan["torch_compile"] and "this run is not compiled" in plan["advice"][-1]
    enough = plan["advice"][-1].partition("That needs --host-memory ")[2].partition(",")[0]
    larger = mt.plan(tmp_path, **H200 | {"host_memory": enough})
    assert larger["fits"] and larger["torch_compile"] and larger["step_seconds"] < 1.01 * plan["step_seconds"]


def test_a_resumed_run_wants_what_it_had_and_train_warns_if_there_is_no_room(tmp_path, monkeypatch, caplog):
    store, rows, options = make_store(tmp_path), random_rows(4), {"batch_size": 1, "device": "cpu"}
    with monkeypatch.context() as patch:  # recorded as compiled, without the wait
        patch.setattr(assembly, "warm_up", lambda compute, *_: (compute.kernels._replace(compiled=True), None))
        mt.train(store, rows, stop_after=1, torch_compile=True, **options)
    assert mt.plan(store, rows, disk_bandwidth="1GB/s", **options)["torch_compile"]
    monkeypatch.setattr("megatrain_tiered.sizing.compile_choice.COMPILER_BYTES", 1 << 50)
    mt.train(store, rows, **options)
    assert "this run is not compiled" in caplog.text and "kernels was compiled, is eager" in caplog.text
