"""Whole runs: repeatable, resumable, shared between processes, and never overwritten."""

import json
import random
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import main
from data import Metrics
from harness.errors import UserError
from harness.run.directory import list_checkpoints, lock_directory
from harness.run.plots import plot_curves
from harness.run.saved import open_for_inference
from tests.helpers import (
    EXAMPLES,
    NO_DROPOUT,
    TINY,
    VARIANTS,
    assert_same_run,
    call_after_step,
    make_torchrun_arguments,
    read_metrics,
    run_cli,
    start_run,
    write_config,
)


def wait_for_step(process, run_dir, step):
    path = Path(run_dir) / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


@pytest.mark.parametrize("name", VARIANTS)
def test_same_seed_gives_same_run(tiny, tmp_path, name):
    for directory, seed in [("a", 0), ("b", 0), ("c", 1)]:
        main.run(tiny.apply_overrides(attention_type=name, seed=seed, run_dir=str(tmp_path / directory)))
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert read_metrics(tmp_path / "a") != read_metrics(tmp_path / "c")


def test_run_says_when_it_has_not_learned(tiny, capsys, monkeypatch):
    monkeypatch.setattr("harness.run.run.plot_curves", plot_curves)
    result = main.run(tiny)
    assert result["test_loss"] > result["context_free_loss"]
    assert "did not learn: its loss is not 0.1 nats under" in capsys.readouterr().out
    assert (Path(tiny.run_dir) / "curves.png").stat().st_size > 5000


def test_kills_and_signals_change_nothing(tiny, tmp_path):
    """With a checkpoint at every step, most moments fall inside a save."""
    settings = tiny.apply_overrides(
        attention_type="custom", optimizer="muon", adaptive_lr="cosine", early_stopping=9, epochs=40
    )
    main.run(settings.apply_overrides(run_dir=str(tmp_path / "unbroken")))
    for step, number, every in [(4, signal.SIGKILL, 1), (12, signal.SIGTERM, None), (25, signal.SIGKILL, 7)]:
        process = start_run(settings.apply_overrides(resume=True, checkpoint_every=every))
        wait_for_step(process, settings.run_dir, step)
        process.send_signal(number)
        output = process.communicate()[0]
        if number == signal.SIGTERM:
            assert process.returncode == 143 and "resume=True" in output
            assert list_checkpoints(tmp_path / "run")[-1].name == f"step-{len(read_metrics(settings.run_dir))}"
    main.run(settings.apply_overrides(resume=True))
    assert_same_run(tmp_path / "unbroken", settings.run_dir)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-40"]


@pytest.mark.parametrize("step", [2, 6])
def test_ctrl_c_saves_and_run_continues(tiny, tmp_path, monkeypatch, step):
    main.run(tiny.apply_overrides(run_dir=str(tmp_path / "unbroken")))
    call_after_step(monkeypatch, step, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        run_cli("--config", write_config(tiny))
    main.run(tiny.apply_overrides(resume=True))
    assert_same_run(tmp_path / "unbroken", tiny.run_dir)


def test_early_stopping_keeps_best_weights(tiny):
    result = main.run(tiny.apply_overrides(learning_rate=0.3, epochs=300, validate_every=2, early_stopping=2))
    losses = [line["validation_loss"] for line in read_metrics(tiny.run_dir) if "validation_loss" in line]
    assert result["steps"] < 300
    assert result["validation_loss"] == min(losses) == losses[-3]


def test_budgets_in_passes_and_in_seconds(tiny, tmp_path):
    assert main.run(tiny.apply_overrides(passes=2.0, batch_size=90))["steps"] == 8  # 360 training rows
    main.run(tiny.apply_overrides(max_seconds=0.3, run_dir=str(tmp_path / "timed")))
    clock = [json.loads(line)["seconds"] for line in (tmp_path / "timed" / "metrics.jsonl").read_text().splitlines()]
    assert [seconds >= 0.3 for seconds in clock] == [False] * (len(clock) - 1) + [True]


def test_nothing_is_overwritten_or_resumed_with_other_settings(tiny, tmp_path, corpus):
    settings = tiny.apply_overrides(dataset=str(shutil.copy(corpus, tmp_path)))
    result = main.run(settings)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    for changes, cause in [
        ({}, "already holds a run"),
        ({"resume": True, "learning_rate": 0.1}, "learning_rate was 0.003, now 0.1"),
        ({"run_dir": str(tmp_path / "other"), "save_weights_path": str(tmp_path / "run" / "model")}, "already exists"),
        ({"run_dir": str(tmp_path / "run" / "result.json" / "x")}, "cannot write"),
    ]:
        with pytest.raises(UserError, match=cause):
            main.run(settings.apply_overrides(**changes))
    assert main.run(settings.apply_overrides(resume=True)) == result
    with lock_directory(tmp_path / "run"), pytest.raises(UserError, match="another process"):
        main.run(settings.apply_overrides(resume=True))
    with open(settings.dataset, "a") as file:
        file.write("One more line.\n")
    with pytest.raises(UserError, match="the data changed"):
        main.run(settings.apply_overrides(resume=True))
    assert before == {path: path.read_bytes() for path in before}


def test_full_disk_is_found_early(tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="MB free"):
        main.run(tiny)


def test_failed_save_leaves_last_checkpoint(tiny, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    main.run(tiny.apply_overrides(run_dir=str(tmp_path / "unbroken")))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        call_after_step(patch, 3, lambda _: patch.setattr(torch, "save", no_space))
        main.run(tiny.apply_overrides(checkpoint_every=2))
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
    main.run(tiny.apply_overrides(resume=True))
    assert_same_run(tmp_path / "unbroken", tiny.run_dir)


@pytest.mark.parametrize(("poisoned", "noticed"), [(3, 3), (4, 4), (5, 6)])
def test_loss_that_is_not_finite_stops_run(tiny, tmp_path, monkeypatch, poisoned, noticed):
    call_after_step(monkeypatch, poisoned, lambda step: step.optimizer.parameters[0].data.fill_(float("nan")))
    with pytest.raises(UserError, match=f"finite at step {noticed}.*learning_rate"):
        main.run(tiny.apply_overrides(checkpoint_every=2))
    assert all(p.isfinite().all() for p in open_for_inference(tiny.run_dir, {})[0].parameters())


def test_running_out_of_memory_names_settings(tiny, monkeypatch):
    call_after_step(monkeypatch, 1, lambda _: torch.empty(2**58))
    with pytest.raises(SystemExit, match="out of memory. Lower batch_size"):
        run_cli("--config", write_config(tiny))


def test_processes_and_accumulation_give_same_losses(tiny, tmp_path):
    """Seven rows of unequal length do not share out evenly. The two processes are also stopped and resumed."""
    settings = tiny.apply_overrides(
        **NO_DROPOUT,
        attention_type=["custom", EXAMPLES["Gated"]],
        batch_size=7,
        epochs=30,
        max_sentence_len=64,
        held_out_share=0.22,
    )
    one = main.run(settings)
    main.run(settings.apply_overrides(gradient_accumulation_steps=3, run_dir=str(tmp_path / "accumulated")))
    shared = settings.apply_overrides(
        gradient_accumulation_steps=2, gradient_checkpointing=True, resume=True, run_dir=str(tmp_path / "two")
    )
    process = start_run(shared, make_torchrun_arguments())
    wait_for_step(process, shared.run_dir, 3)
    process.terminate()
    assert "Stopped after step" in process.communicate()[0]
    output = start_run(shared, make_torchrun_arguments()).communicate()[0]
    assert output.count("Test loss") == 1, output
    for directory in ("accumulated", "two"):
        result = json.loads((tmp_path / directory / "result.json").read_text())
        assert (result["test_rows"], result["test_loss"]) == (88, pytest.approx(one["test_loss"], abs=1e-4))
        assert read_metrics(tmp_path / directory) == [
            pytest.approx(line, abs=1e-4) for line in read_metrics(settings.run_dir)
        ]


@pytest.mark.parametrize("name", ["actual", "custom"])
def test_masked_model_beats_unigram_loss(tiny, name):
    recipe = {key: value for key, value in tiny.model_dump(exclude_unset=True).items() if key != "learning_rate"}
    result = main.train(
        "default", **recipe | {"attention_type": name, "epochs": 150, "validate_every": 150, "batch_size": 16}
    )
    assert result.test_loss < result.context_free_loss - 0.3 and result.explain_not_learned() is None


def test_run_that_overfits_stops_and_keeps_its_best_weights(tiny, tmp_path):
    pick = random.Random(0)
    words = [pick.randbytes(2).hex() for _ in range(40)]
    (tmp_path / "noise.txt").write_text("\n".join(" ".join(pick.choices(words, k=4)) for _ in range(30)))
    data = {"dataset": str(tmp_path / "noise.txt"), "held_out_share": 0.3, "task": "lm"}
    result = main.run(tiny.apply_overrides(**data, **NO_DROPOUT, learning_rate=0.02, epochs=500, validate_every=20))
    losses = [line["validation_loss"] for line in read_metrics(tiny.run_dir) if "validation_loss" in line]
    assert result.kept_step == result.best_step < result.steps < 500
    assert result.validation_loss == min(losses) < losses[-1] - 0.5


def test_noisy_validation_does_not_choose():
    model = SimpleNamespace(state_dict=dict, config=SimpleNamespace(training_progress=1.0))
    generator, kept_last = np.random.default_rng(0), 0
    for _ in range(200):
        best, difficulty = main.BestCheckpoint(), generator.exponential(3, 300)
        for step in range(1, 11):  # ten equally good models
            items = difficulty + generator.normal(0, 0.5, 300)
            best.update(step, Metrics(1, items.mean(), "", {}, items), None, model, TINY)
            assert not best.should_stop(step, step / 20, TINY)
        kept_last += not best.should_be_restored(10, TINY)
    assert kept_last > 160  # the lowest of ten is the last one time in ten


def test_last_step_is_validated(tiny):
    main.run(tiny.apply_overrides(epochs=7, validate_every=4, early_stopping=3))
    assert [line["step"] for line in read_metrics(tiny.run_dir) if "validation_loss" in line] == [4, 7]


@pytest.mark.parametrize(
    ("changes", "expected_steps"),
    [
        ({"epochs": 10}, [5, 10]),
        ({"epochs": 10, "early_stopping": 20}, list(range(1, 11))),
        ({"epochs": 10, "batch_size": 1}, [10]),
        ({"epochs": 10, "batch_size": 64}, list(range(1, 11))),  # more than one pass
    ],
)
def test_validation_of_single_pass_reads_no_more_than_training(tiny, changes, expected_steps):
    main.run(
        tiny.apply_overrides(
            validate_every=None, validation_batches=1, test_batch_size=16, batch_size=4
        ).apply_overrides(**changes)
    )
    assert [line["step"] for line in read_metrics(tiny.run_dir) if "validation_loss" in line] == expected_steps


def test_training_never_makes_loaded_weights_worse(tiny, tmp_path):
    first = main.run(tiny.apply_overrides(epochs=60, validate_every=60))
    loading = {"load_model_weights": True, "load_weights_path": tiny.run_dir, "run_dir": str(tmp_path / "next")}
    second = main.run(tiny.apply_overrides(**loading, learning_rate=0.5))
    assert (second.kept_step, second.test_loss, second.start_test_loss) == (0, first.test_loss, first.test_loss)


def test_cut_log_is_resumed(tiny, tmp_path, monkeypatch):
    call_after_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        main.run(tiny)
    log = tmp_path / "run" / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-30])
    main.run(tiny.apply_overrides(resume=True))
    assert [line["step"] for line in read_metrics(tiny.run_dir)] == [1, 2, 3, 5, 6]
