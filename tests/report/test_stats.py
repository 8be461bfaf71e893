import json
import shutil
import sys
import time
from collections import defaultdict
from itertools import pairwise

import pytest
from matplotlib.figure import Figure

import megatrain_tiered as mt
from megatrain_tiered.common.counters import COMPUTE, DISK_WAIT, UPDATE, UPLOAD, Interval, split_time
from megatrain_tiered.common.quantities import format_written
from megatrain_tiered.report.plot import draw
from megatrain_tiered.store.writer import Writer
from tests.support import invoke, make_store, metrics_of, random_rows

ROWS = random_rows(16, 20, 20)
OPTIONS = {"batch_size": 4, "cache_size": "1MiB", "device": "cpu"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = make_store(tmp_path_factory.mktemp("stats"))
    store = store.rename(store.with_name(r"cost $\oops$"))
    mt.train(store, ROWS, eval_data=ROWS[:2], **OPTIONS)
    return store


def test_totals_are_the_sums_of_the_steps(store):
    stats, lines = mt.stats(store), metrics_of(store)
    hit, miss = (sum(p[key] for line in lines for p in line["planes"].values()) for key in ("hit_bytes", "miss_bytes"))
    assert list(stats["planes"]) == ["weight", "remainder", "exp_avg", "exp_avg_sq", "gradient", "activation"]
    assert 0 < stats["cache_hit_rate"] == hit / (hit + miss) < 1
    assert stats["disk_read_bytes"] == sum(plane["read_bytes"] for plane in stats["planes"].values()) > 0
    assert stats["disk_write_bytes"] == sum(plane["write_bytes"] for plane in stats["planes"].values()) > 0
    assert stats["tokens_per_second"] == pytest.approx(16 * 20 / sum(line["seconds"] for line in lines))
    parts = ("compute_seconds", "disk_wait_seconds", "copy_wait_seconds", "other_seconds")
    assert sum(stats[part] for part in parts) == pytest.approx(stats["seconds"])


def test_each_moment_counts_once():
    spans = [(COMPUTE, 0, 2), (UPDATE, 1, 3), (DISK_WAIT, 2, 5), (UPLOAD, 0, 5.5), ("disk_0", 0, 9), (COMPUTE, -3, -1)]
    assert split_time([Interval(track, "", start, stop) for track, start, stop in spans], 0, 10) == {
        "compute_seconds": 3,
        "disk_wait_seconds": 2,
        "copy_wait_seconds": 0.5,
        "other_seconds": 4.5,
    }


def test_a_slow_disk_is_named_as_the_bottleneck(tmp_path, monkeypatch):
    store, read = make_store(tmp_path), Writer.read
    monkeypatch.setattr(Writer, "read", lambda *arguments: (time.sleep(0.05), read(*arguments)))
    mt.train(store, ROWS, **OPTIONS | {"cache_size": "128KiB"}, max_steps=1, no_save=True)
    assert mt.stats(store)["bottleneck"].startswith("The bottleneck is the disk")


def test_a_half_written_line_is_left_out(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, ROWS, stop_after=2, **OPTIONS)
    with (store / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert mt.stats(store)["steps"] == 2
    mt.train(store, ROWS, **OPTIONS)
    assert [line["step"] for line in metrics_of(store)] == [1, 2, 3, 4]


def test_the_plot_shows_the_run_on_the_curve_of_its_policy(store, tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    mt.plot_stats(store, tmp_path / "run.png")

    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    axes = {each.get_label(): each for each in figures[0].axes}
    assert list(axes["loss"].lines[0].get_ydata()) == [line["loss"] for line in metrics_of(store)]
    lookahead, lru, measured = (dict(line.get_xydata().tolist()) for line in axes["traffic"].lines)
    assert measured[1.0] == pytest.approx(lookahead[1.0], rel=0.03)
    assert lookahead[1.0] < lru[1.0]
    assert lookahead[max(lookahead)] == 0


def test_the_trace_has_disk_copies_and_compute_on_tracks_that_never_overlap(store, tmp_path):
    assert mt.write_trace(store, tmp_path / "trace.json") == 4
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
    assert {"compute", "update", "upload", "download", "disk_0"} <= tracks.keys()
    assert all(first[1] <= second[0] for spans in tracks.values() for first, second in pairwise(sorted(spans)))


def test_tensorboard_gets_each_step_once_across_a_crash(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    store, options = make_store(tmp_path), OPTIONS | {"report_to": "tensorboard", "save_steps": 2}
    with pytest.raises(ZeroDivisionError):
        mt.train(store, ROWS, on_step=lambda metrics: 1 / (metrics["step"] - 3), **options)
    mt.train(store, ROWS, **options)
    found = reader.EventAccumulator(str(store / "tensorboard")).Reload().Scalars("loss")
    assert [each.step for each in found] == [1, 2, 3, 4]
    assert [each.value for each in found] == pytest.approx([line["loss"] for line in metrics_of(store)])


def test_wandb_gets_each_step_of_one_run(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    store, runs, init = make_store(tmp_path), [], wandb.init

    def offline(**options):
        run = init(**options, mode="disabled")
        runs.append((options["id"], logged := []))
        monkeypatch.setattr(run, "log", logged.append)
        return run

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", offline)
    for stop in (2, None):
        mt.train(store, ROWS, report_to=["wandb"], stop_after=stop, **OPTIONS)

    assert runs[0][0] == runs[1][0]
    found = [(each["step"], each["loss"]) for _, logged in runs for each in logged]
    assert found == [(line["step"], line["loss"]) for line in metrics_of(store)]


def test_a_tracker_that_is_not_installed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mt.MegatrainError, match="pip install wandb"):
        mt.train(make_store(tmp_path), ROWS, report_to="wandb")


def test_drive_wear_is_forecast_at_the_start_and_measured_afterwards(tmp_path, caplog):
    store, options = make_store(tmp_path), OPTIONS | {"no_save": True, "max_steps": 3}

    def steady_writes(**changes):
        mt.train(store, ROWS, **options | changes)
        return metrics_of(store)[-1]["disk_write_bytes"]

    more_cache, more_tokens = steady_writes(cache_size="2MiB"), steady_writes(batch_size=8) / 2
    with caplog.at_level("INFO"):
        written = steady_writes()

    stats, saved = mt.stats(store), [format_written(3 * (written - each)) for each in (more_tokens, more_cache)]
    assert f"a step writes {format_written(written)}, and the whole run {format_written(3 * written)}" in caplog.text
    assert f"--batch-size would save {saved[0]}, 1 MiB more cache {saved[1]}" in stats["wear_advice"] in caplog.text
    assert "per day" in caplog.text
    assert stats["run_write_bytes"] == stats["disk_write_bytes"]
    assert stats["write_bytes_per_day"] == pytest.approx(stats["disk_write_bytes"] / stats["seconds"] * 86400)


@pytest.mark.parametrize("often", [{"eval_steps": 1, "eval_data": ROWS[:2]}, {"save_steps": 1}])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_an_update_between_steps_still_counts_in_the_hit_rate(tmp_path, often, dtype):
    store, options = make_store(tmp_path), OPTIONS | {"cache_size": "256KiB", "gpu_tier": "off", "compute_dtype": dtype}
    plain = mt.stats(mt.train(store, ROWS, output_dir=tmp_path / "plain", **options).store)
    found = mt.stats(mt.train(store, ROWS, **options | often).store)
    for plane in ("remainder", "exp_avg", "gradient"):
        looked_up = [
            each["planes"][plane]["hit_bytes"] + each["planes"][plane]["miss_bytes"] for each in (found, plain)
        ]
        assert looked_up[0] == looked_up[1] > 0
    # Such an update leaves weights cached for the forward after it. Those hits are all that sets the rates apart.
    total = sum(each["hit_bytes"] + each["miss_bytes"] for each in found["planes"].values())
    gained = found["planes"]["weight"]["hit_bytes"] - plain["planes"]["weight"]["hit_bytes"]
    assert found["cache_hit_rate"] - gained / total == pytest.approx(plain["cache_hit_rate"], abs=0.05)


@pytest.mark.parametrize(("part", "named"), [("checkpoint", "saving checkpoints"), ("evaluation", "evaluation")])
def test_what_happens_between_steps_can_be_the_bottleneck(store, tmp_path, part, named):
    copy = shutil.copytree(store, tmp_path / "store")
    status = json.loads((copy / "status.json").read_text())
    status[part]["seconds"] = 10**6
    (copy / "status.json").write_text(json.dumps(status))
    assert mt.stats(copy)["bottleneck"].startswith(f"The bottleneck is {named}, with 100%")


def test_several_runs_share_a_table_and_a_plot_whose_legends_cover_no_data(tmp_path):
    store, runs = make_store(tmp_path), [tmp_path / "_a $x^$", tmp_path / "b"]
    for run, options in zip(runs, ({"eval_split": 2, "eval_on_start": True}, {"lora_r": 2}), strict=True):
        mt.train(store, random_rows(10), output_dir=run, batch_size=4, device="cpu", **options)

    shown = invoke("stats", *runs, "--plot", tmp_path / "both.png")

    assert [line.split("  ")[0] for line in shown.stdout.splitlines()] == ["store", *map(str, runs)]
    assert all(f"{mt.stats(run)['loss']:.4f}" in shown.stdout for run in runs) and (tmp_path / "both.png").exists()
    for chosen in (runs, runs[:1]):
        figure = draw([mt.Store.open(run) for run in chosen])
        figure.draw_without_rendering()
        legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
        assert {"Gradient norm", "Learning rate"} <= {axes.get_title() for axes in figure.axes}
        assert legends and not any(
            each.get_window_extent().overlaps(axes.bbox) for each in legends for axes in figure.axes
        )
