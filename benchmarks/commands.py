"""Each command from start to end, from the shell and from Python, on a small and on a large input."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import chdir, redirect_stdout
from importlib import import_module
from io import StringIO
from typing import NamedTuple

from transformers import AutoModel

from benchmarks.timing import run_in_process
from harness.code.core import PROJECT_ROOT
from harness.terminal import format_table

BERT, MODERNBERT, SMOLLM = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M"
HEDGEHOG, SOFTPICK = (f"{PROJECT_ROOT}/examples/{name.lower()}.py:{name}" for name in ("Hedgehog", "Softpick"))
PYTHON_COMMANDS = ("train", "test", "compare", "judge")


class Command(NamedTuple):
    name: str
    input_description: str
    arguments: list[str]
    overrides: Mapping[str, object]  # a list is a sweep


def iter_commands() -> Iterator[Command]:
    """Later commands read the directories that earlier ones write."""
    short = {"epochs": 20, "test_epochs": 4}
    loaded = {"epochs": 2, "batch_size": 8, "test_epochs": 1}
    transfer = loaded | {"attention_type": HEDGEHOG, "transfer_steps": 10, "epochs": 0}
    yield Command("train", "20 steps of the default model", [], short | {"run_dir": "run"})
    yield Command("train", "2 steps of ModernBERT-base", [], loaded | {"load_weights_path": MODERNBERT})
    yield Command("train", "10 transfer steps, default model", [], transfer | {"load_weights_path": "run"})
    yield Command("train", "10 transfer steps, BERT-base", [], transfer | {"load_weights_path": BERT})
    yield Command("test", "3,200 sequences, default model", ["run"], {"test_epochs": 100})
    yield Command(
        "test", "32 sequences, SmolLM2, with a swap", [SMOLLM], {"test_epochs": 1, "attention_type": "custom"}
    )
    yield Command("predict", "one mask, default model", ["run", "the [MASK] of the union"], {})
    yield Command("predict", "one mask, ModernBERT-base", [MODERNBERT, "the [MASK] of the union"], {})
    yield Command("plot", "8 heads, default model", ["run", "the state of the union"], {})
    yield Command("plot", "144 heads, BERT-base", [BERT, "the state of the union"], {})
    for length in (32, 512):
        yield Command("check", f"{length} tokens", [SOFTPICK], {"max_sentence_len": length})
    for seed_count in (2, 10):
        study = short | {"attention_type": ["actual", "gated"], "seeds": seed_count, "run_dir": f"study-{seed_count}"}
        runs = f"{3 * seed_count} runs of 20 steps"
        yield Command("compare", runs, [], study)
        yield Command("compare", f"{runs}, all reused", [], study)
        yield Command("report", runs, [f"study-{seed_count}"], {})
    for model_type in ("bert", "llama"):
        yield Command("judge", f"budget=0.1, {model_type}", ["gated"], {"budget": 0.1, "model_type": model_type})


def time_in_shell(command: Command, directory: str) -> float:
    values = {key: ",".join(value) if isinstance(value, list) else value for key, value in command.overrides.items()}
    words = [command.name, *command.arguments, *(f"{key}={value}" for key, value in values.items())]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, PROJECT_ROOT / "main.py", *words], cwd=directory, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def call_from_python(command: Command, directory: str) -> None:
    with chdir(directory), redirect_stdout(StringIO()):
        getattr(import_module("main"), command.name)(*command.arguments, **command.overrides)


def time_swap(name: str) -> float:
    model = AutoModel.from_pretrained(name)
    start = time.perf_counter()
    import_module("main").swap_attention(model, "custom")
    return time.perf_counter() - start


def benchmark_commands() -> None:
    """Python's times leave out the import of torch. The shell goes first, so it also fills the data cache."""
    rows = [["command", "input", "shell, seconds", "Python, seconds"]]
    with tempfile.TemporaryDirectory() as shell_directory, tempfile.TemporaryDirectory() as python_directory:
        for command in iter_commands():
            cells = [f"{time_in_shell(command, shell_directory):.1f}", ""]
            if command.name in PYTHON_COMMANDS:
                cells[1] = f"{run_in_process(call_from_python, command, python_directory)[0]:.1f}"
            rows.append([command.name, command.input_description, *cells])
    rows += [["swap_attention", name, "", f"{run_in_process(time_swap, name)[2]:.2f}"] for name in (BERT, SMOLLM)]
    print(format_table(rows) + "\n", flush=True)
