"""What `plan` makes of a drive's limits, and what it advises against them."""

import pytest

import megatrain_tiered as mt
from megatrain_tiered.planner.simulator import DISK_EFFICIENCY
from tests.planner.test_plan import H200, config_in

ON_DISK = H200 | {"host_memory": "4GiB", "gpu_tier": "off", "torch_compile": False}


def test_lean_is_named_with_the_gain_that_its_own_plan_shows(tmp_path):
    reference = config_in(tmp_path)
    exact, lean = (mt.plan(reference, lean=each, **ON_DISK) for each in (False, True))
    assert exact["step_seconds"] > 2 * lean["step_seconds"]
    assert exact["advice"][0].startswith(f"--lean would be {exact['step_seconds'] / lean['step_seconds']:.1f} times")
    assert not any("--lean" in each for each in lean["advice"] + mt.plan(reference, **H200)["advice"])


def test_a_drives_write_rate_size_and_endurance_count(tmp_path):
    reference = config_in(tmp_path)
    machine = ON_DISK | {"disk_bandwidth": "4GB/s"}
    plain = mt.plan(reference, **machine)
    poor = mt.plan(reference, disk_write_bandwidth="1GB/s", disk_size="20GB", disk_endurance="600TBW", **machine)
    longer = plain["disk_write_bytes"] * (1 / 1e9 - 1 / 4e9) / DISK_EFFICIENCY
    assert poor["step_seconds"] - plain["step_seconds"] == pytest.approx(longer, rel=0.02)
    assert poor["drive_life_days"] == pytest.approx(600e12 / poor["write_bytes_per_day"])
    assert plain["drive_life_days"] is None and plain["fits"]
    assert not poor["fits"] and "--disk-size is 20" in poor["problems"][0]


@pytest.mark.parametrize("value", ["0", "600"])
@pytest.mark.parametrize("name", ["disk_write_bandwidth", "disk_size", "disk_endurance"])
def test_a_number_that_has_lost_its_unit_is_refused(tmp_path, name, value):
    with pytest.raises(mt.MegatrainError, match=f"--{name.replace('_', '-')} is '{value}', but must be 1MB"):
        mt.plan(config_in(tmp_path), **H200, **{name: value})


@pytest.mark.parametrize(
    ("given", "more"),
    [
        ({"optim": "adamw_torch"}, {"optim": "adamw_8bit"}),
        ({"lean": True, "optim": "adamw", "master_bits": 32}, {"optim": "adamw_8bit", "master_bits": 24}),
        ({"optim": "muon"}, {}),
    ],
)
def test_an_option_that_would_win_over_lean_is_named_beside_it(tmp_path, given, more):
    options = ON_DISK | given | {"disk_endurance": 1.4e15}
    plan, advised = (mt.plan(config_in(tmp_path), **options | each) for each in ({}, more | {"lean": True}))
    flags = "".join(f" --{name.replace('_', '-')} {value}" for name, value in more.items())
    assert plan["advice"][0].startswith(f"--lean{flags} would be {plan['step_seconds'] / advised['step_seconds']:.1f}")
    assert f"last {advised['drive_life_days']:,.0f} days instead of {plan['drive_life_days']:,.0f}" in plan["advice"][0]


def test_the_advice_says_if_lean_would_be_refused(tmp_path):
    advice = mt.plan(config_in(tmp_path), cache_size="128MiB", **ON_DISK)["advice"][0]
    assert "But it would not fit: --cache-size 128MiB is below the smallest cache" in advice


@pytest.mark.parametrize(("options", "named"), [({}, True), ({"lean": True}, False), ({"lora_r": 8}, False)], ids=str)
def test_a_lack_of_space_names_lean_only_where_it_applies(tmp_path, options, named):
    (problem,) = mt.plan(config_in(tmp_path), disk_size="1GB", disk_endurance=1e17, **H200 | options)["problems"]
    assert ("--lean" in problem) is named


@pytest.mark.parametrize(("writes", "hidden"), [("3GB/s", True), ("1GB/s", False)])
def test_the_batch_that_hides_the_disk_allows_for_slow_writes(tmp_path, writes, hidden):
    options = ON_DISK | {
        "lean": True,
        "gpu_model": "RTX4090",
        "disk_bandwidth": "7GB/s",
        "disk_write_bandwidth": writes,
    }
    rows = mt.plan(config_in(tmp_path), **options)["hiding_batch_size"]
    large = mt.plan(tmp_path, **options | {"batch_size": rows or 512})
    assert bool(rows) == (large["disk_wait_seconds"] <= 0.05 * large["step_seconds"]) == hidden
