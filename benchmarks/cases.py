"""What is timed beside what."""

from collections.abc import Callable
from functools import partial
from itertools import chain

from benchmarks import steps, whole_jobs
from benchmarks.commands import benchmark_commands
from benchmarks.timing import DEVICE, Work, Workload, run_benchmark, run_in_process
from harness.config.catalogue import CATALOGUE
from harness.config.loader import Config
from harness.config.settings import Settings
from harness.run.setup import time_steps
from harness.terminal import format_table
from harness.train.device import get_fastest_precision

Builder = Callable[..., Work]
BACKBONE_MODELS = {
    "roberta": ("mlm", "FacebookAI/roberta-base"),
    "modernbert": ("mlm", "answerdotai/ModernBERT-base"),
    "llama": ("lm", "HuggingFaceTB/SmolLM2-135M"),
}
DNNS = ("custom_with_values", "custom")
STEP_COUNT_FACTOR = 1 if DEVICE == "cpu" else 20  # steps in a turn


def load_settings(preset: str, **changes: object) -> Settings:
    local = {"dataset": "sotu", "precision": get_fastest_precision(DEVICE), "compile": False}
    return Config.open(preset).build_settings(local | changes)


load_small_settings = partial(load_settings, "default")
load_base_settings = partial(load_settings, "dabert")


def make_workload(name: str, build: Builder, settings: Settings, *more: object) -> Workload:
    return Workload(
        f"{name}{', compiled' * bool(settings.compile)}", partial(build, settings, *more), settings.precision
    )


def make_our_workload(settings: Settings, name: str = "DABERT") -> Workload:
    return make_workload(name, steps.build_training, settings)


def make_stock_workloads(
    settings: Settings, compiled: bool = True, build: Builder = steps.build_stock_training
) -> list[Workload]:
    """Which attention is quickest for stock depends on the hardware, so both run."""
    ways = [("sdpa", False), ("eager", False)] + [("eager" if DEVICE == "cpu" else "sdpa", True)] * compiled
    return [
        make_workload(f"stock {settings.precision}, {way}", build, settings.apply_overrides(compile=c), way)
        for way, c in ways
    ]


def make_default_stock_workload(settings: Settings) -> Workload:
    return make_workload(
        "stock at its defaults (fp32)", steps.build_stock_training, settings.apply_overrides(precision="fp32"), "sdpa"
    )


def benchmark_reference() -> None:
    workloads = [
        make_our_workload(load_base_settings(compile=True)),
        make_our_workload(load_base_settings()),
        make_stock_workloads(load_base_settings())[-1],
        make_default_stock_workload(load_base_settings()),
    ]
    run_benchmark("a step of the reference experiment", workloads, step_count=STEP_COUNT_FACTOR, turn_count=11)


def benchmark_default() -> None:
    """Stock BERT has no relative positions, so it keeps its table."""
    for precision in dict.fromkeys([get_fastest_precision(DEVICE), "fp32"]):
        settings = load_small_settings(precision=precision)
        workloads = [
            make_our_workload(settings.apply_overrides(compile=True)),
            make_our_workload(settings),
            *make_stock_workloads(settings)[1:],
        ]
        run_benchmark(f"a step of the default model, {precision}", workloads, step_count=20)


def benchmark_skipping() -> None:
    """What a DNN gains from leaving out the pairs with padding or with the future."""
    causal = {"task": "lm", "max_sentence_len": 128, "batch_size": 8}
    for title, settings, repeats in [
        ("2 layers of the reference", load_base_settings(num_hidden_layers=2), 1),
        ("causal", load_small_settings(**causal), 5),
    ]:
        for name in DNNS:
            settings = settings.apply_overrides(attention_type=name)
            run_benchmark(
                f"{title}, {name}",
                [
                    make_our_workload(settings),
                    make_workload("every pair", steps.build_training_without_skipping, settings),
                ],
                repeats,
                turn_count=3,
            )


def benchmark_variants() -> None:
    workloads = [
        make_our_workload(load_small_settings(attention_type=name, compile=c), name)
        for c in (True, False)
        for name in ("actual", *DNNS)
    ]
    run_benchmark("a step of the default model, by attention", workloads, step_count=20)


def benchmark_catalogue() -> None:
    """As `judge` times an idea: an uncompiled step on one thread, in turn with the dot product's."""
    baseline = load_settings("code", dataset="sympy")
    rows = [["a step of --preset code", "time", "memory"]]
    for name in (*DNNS, *CATALOGUE):
        pair = [baseline, baseline.apply_overrides(attention_type=name)]
        baseline_cost, cost = run_in_process(time_steps, pair)[2]
        memory = f"{cost.peak_bytes / baseline_cost.peak_bytes:.2f}x" if cost.peak_bytes else ""
        rows.append([name, f"{cost.compute_ratio(baseline_cost):.2f}x", memory])
    print(format_table(rows) + "\n", flush=True)


def benchmark_pairs() -> None:
    for layers, repeats in [(2, 3), (10, 1)]:
        settings = load_base_settings(
            attention_type="custom_with_values", DNN_layers=layers, attention_probs_dropout_prob=0.0
        )
        workloads = [
            make_workload("DABERT", steps.build_pair_dnn, settings.apply_overrides(compile=c), False)
            for c in (True, False)
        ]
        workloads.append(make_workload("concatenating every pair", steps.build_pair_dnn, settings, True))
        run_benchmark(
            f"the pairwise DNN, {layers} layers", workloads, step_count=repeats * STEP_COUNT_FACTOR, turn_count=5
        )


def benchmark_memory() -> None:
    """The profiler that counts tensors uses memory itself, so the peak comes from another process."""
    jobs = {"peak MB": lambda settings: run_in_process(steps.run_few_steps, settings)[1]}
    if DEVICE == "cpu":
        jobs["tensors MB"] = lambda settings: run_in_process(steps.measure_step_tensor_bytes, settings)[2] / 1e6
    rows = [["memory of a step", *(cell for title in jobs for cell in (title, "ratio"))]]
    for length, batch in [(128, 32), (512, 8)]:
        settings = partial(load_small_settings, max_sentence_len=length, batch_size=batch)
        found = {name: [job(settings(attention_type=name)) for job in jobs.values()] for name in ("actual", *DNNS)}
        for name, sizes in found.items():
            cells = [
                (f"{size:.0f}", f"{size / plain:.2f}x") for size, plain in zip(sizes, found["actual"], strict=True)
            ]
            rows.append([f"{batch} x {length}, {name}", *chain(*cells)])
    print(format_table(rows) + "\n", flush=True)


def benchmark_testing() -> None:
    for name, settings in [
        ("the default model", load_small_settings()),
        ("BERT-base, 4 batches", load_base_settings(test_epochs=4)),
    ]:
        workloads = [
            make_workload("DABERT", steps.build_testing, settings),
            *make_stock_workloads(settings, build=steps.build_stock_testing),
        ]
        run_benchmark(f"testing {name}", workloads, step_count=1, turn_count=5)


def benchmark_shapes() -> None:
    cases: list[dict[str, object]] = [
        {"max_sentence_len": 128, "batch_size": 16}, {"max_sentence_len": 512, "batch_size": 4},
        {"batch_size": 8}, {"batch_size": 256}, {"packing": False}, {"precision": "fp32"},
    ]  # fmt: skip
    for changes in cases:
        title = ", ".join(f"{key}={value}" for key, value in changes.items())
        run_benchmark(
            title,
            [
                make_our_workload(load_small_settings(**changes)),
                *make_stock_workloads(load_small_settings(**changes), compiled=False),
            ],
            step_count=3 * STEP_COUNT_FACTOR,
            turn_count=5,
        )


def benchmark_fine_tuning() -> None:
    settings = load_settings("glue", load_model_weights=False, batch_size=16)
    workloads = [
        make_our_workload(settings),
        *make_stock_workloads(settings)[1:],
        make_default_stock_workload(settings),
    ]
    run_benchmark(
        "a fine-tuning step, padded to the longest sequence", workloads, step_count=STEP_COUNT_FACTOR, turn_count=5
    )


def benchmark_backbones() -> None:
    """The small model in each backbone, and each published model on the sentences of the reference experiment."""
    for model_type, (task, name) in BACKBONE_MODELS.items():
        small = load_small_settings(model_type=model_type, task=task)
        large = load_base_settings(load_weights_path=name, task=task, batch_size=16, learning_rate=1e-6)
        for title, settings, step_count in [(f"a small {model_type}", small, 20), (name, large, STEP_COUNT_FACTOR)]:
            workloads = [make_our_workload(settings.apply_overrides(compile=c)) for c in (True, False)]
            run_benchmark(title, [*workloads, *make_stock_workloads(settings)], step_count, turn_count=5)


def benchmark_time_to_loss() -> None:
    whole_jobs.benchmark_time_to_loss(load_small_settings())


def benchmark_start_up() -> None:
    whole_jobs.benchmark_start_up()


def benchmark_preparation() -> None:
    whole_jobs.benchmark_preparation(load_small_settings())


CASES = {
    case.__name__.removeprefix("benchmark_"): case
    for case in (
        benchmark_reference,
        benchmark_default,
        benchmark_variants,
        benchmark_catalogue,
        benchmark_skipping,
        benchmark_pairs,
        benchmark_memory,
        benchmark_testing,
        benchmark_shapes,
        benchmark_fine_tuning,
        benchmark_backbones,
        benchmark_time_to_loss,
        benchmark_start_up,
        benchmark_preparation,
        benchmark_commands,
    )
}
