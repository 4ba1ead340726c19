"""Train, test and save a model: `python main.py`. For the other commands: `python main.py --help`."""

import copy
import math

# Lazy, so that --help and a mistyped setting need not wait for torch.
lazy import torch
lazy from torch import Tensor, nn

from harness.cli.commands import dispatch
from harness.config.loader import Config
from harness.config.settings import Settings
lazy from data import Metrics, Task
lazy from harness.check.command import reject_leaks, require_no_leak
lazy from harness.compare.command import compare_keywords
lazy from harness.judge.command import judge_attentions
lazy from harness.judge.scorecard import Scorecard
lazy from harness.report.report import Report
lazy from harness.run.diagnostics import compute_diagnostics
lazy from harness.run.result import Result, Tested
lazy from harness.run.resuming import pin_run_code
lazy from harness.run.run import Run, open_run
lazy from harness.run.summary import format_recovery
lazy from harness.run.swap import swap_in_place
lazy from harness.run.testing import build_test_result, test_saved
lazy from harness.train.attention_transfer import transfer_attention
lazy from harness.train.evaluate import evaluate
lazy from harness.train.machine import Machine
lazy from harness.train.step import TrainStep
lazy from model import Model


def run(settings: Settings) -> Result:
    """One whole experiment. `this_run` holds the run's directory, the log and the checkpoints."""
    with open_run(settings) as this_run:
        if result := this_run.get_finished_result():
            return result

        task = this_run.setup.task  # sequences, masks and batches (data.py)
        model = this_run.build_starting_model()  # BERT with the chosen attention (model.py, attention.py)
        if this_run.settings.transfer_steps and not this_run.last_checkpoint:
            recover_swap(model, task, this_run)
        best = fit(model, task, this_run)
        validation = this_run.validation or evaluate(model, task, "validation", this_run.machine)
        tested = score_test_split(model, task, this_run.machine)
        return this_run.finish(model, validation, tested, best.step, best.solved_step)


def recover_swap(model: Model, task: Task, this_run: Run) -> None:
    """Attention transfer from the loaded weights' own attention, before ordinary training."""
    machine = this_run.machine
    teacher = this_run.setup.load_teacher().to(machine.device.torch_device)
    original, swapped = (evaluate(each, task, "validation", machine).loss for each in (teacher, model))
    swapped_weights = copy.deepcopy(model.state_dict())
    transfer_attention(model, teacher, task, machine)
    recovered = evaluate(model, task, "validation", machine).loss
    if not recovered <= swapped:  # a smaller error in each layer can still be a larger loss
        model.load_state_dict(swapped_weights)
    this_run.print_rank0(format_recovery(original, swapped, recovered))


def fit(model: Model, task: Task, this_run: Run) -> BestCheckpoint:
    """The training loop, for every task. It leaves in `model` the weights that are tested and saved."""
    settings, machine = this_run.settings, this_run.machine
    step_count = settings.count_steps(task.size("train"))
    validation_count = count_validations(task, step_count)
    train_step = TrainStep(model, settings, machine)  # forward, backward, clipping, then AdamW and Muon
    best = BestCheckpoint()
    this_run.resume(train_step.optimizer, vars(best))

    def get_progress(step: int) -> float:
        return this_run.progress.seconds / settings.max_seconds if settings.max_seconds else step / step_count

    def validate(step: int) -> None:
        this_run.read_metrics()
        validation = evaluate(model, task, "validation", machine)
        this_run.record_validation(validation)
        best.update(step, validation, task.get_deciding_score(validation), model, settings)

    with this_run.open_training(train_step, vars(best)):
        if this_run.begins_with_weights_for_this_task:  # they are the ones to beat
            this_run.progress.start_test_loss = evaluate(model, task, "test", machine).loss
            validate(0)

        for step in range(this_run.progress.step, step_count):
            progress = get_progress(step)
            if progress >= 1 or best.should_stop(step, progress, settings):
                break
            # At the middle of the step, so that neither the first nor the last has a learning rate of zero
            factor = get_schedule_factor(settings, progress + 0.5 / step_count, step + 0.5)
            learning_rate = settings.learning_rate * factor

            batches = this_run.begin_step(step)  # task.get_training_batches(step)
            losses = train_step(batches, learning_rate, progress)
            this_run.end_step(losses, learning_rate)

            progress = min(1.0, get_progress(step + 1))
            model.set_progress(progress)
            if is_validation_due(settings, step + 1, progress, best.validations, validation_count):
                validate(step + 1)

        if best.should_be_restored(this_run.progress.step, settings):
            model.load_state_dict(best.weights)
            model.set_progress(best.progress)
            this_run.record_restored_step(best.step)
        best.weights = None  # as large as the model, and no longer needed
    return best


def get_schedule_factor(settings: Settings, progress: float, step: float) -> float:
    """The fraction of `learning_rate` to use. `progress` runs from 0 to 1."""
    if settings.adaptive_lr is None:
        return 1.0
    warmup_is_in_steps = settings.warmup >= 1
    elapsed = step if warmup_is_in_steps else progress
    if elapsed < settings.warmup:
        return elapsed / settings.warmup
    remaining = max(0.0, 1 - progress)
    if settings.adaptive_lr == "wsd":
        return min(1.0, remaining / settings.decay_share)
    warmup_fraction = settings.warmup
    if warmup_is_in_steps:
        step_count = step / progress  # under max_seconds, an estimate
        warmup_fraction = settings.warmup / step_count
    remaining_after_warmup = remaining / (1 - warmup_fraction)
    if settings.adaptive_lr == "linear":
        return remaining_after_warmup
    return (1 - math.cos(math.pi * remaining_after_warmup)) / 2


def count_validations(task: Task, step_count: int) -> int:
    """Ten. A run that repeats no data cannot overfit, so its validations read at most as much as its training."""
    trained_count = step_count * task.settings.batch_size
    if task.settings.early_stopping or trained_count > task.size("train"):
        return 10
    return min(10, trained_count // len(task.get_held_out_order("validation")))


def is_validation_due(settings: Settings, step: int, progress: float, done_count: int, planned_count: int) -> bool:
    """At even intervals, and always after the last step."""
    if progress >= 1:
        return True
    if settings.validate_every:
        return step % settings.validate_every == 0
    return int(planned_count * progress) > done_count


class BestCheckpoint:
    """The best validation so far. It decides when training stops early, and which weights are tested."""

    step = 0
    progress = 1.0
    shortfall: tuple[float, float] | None = None  # minus the task's score, and the loss to break ties
    items: Tensor | None = None  # the loss or the miss on each validation item
    weights: dict[str, Tensor] | None = None
    validations = 0
    validations_since = 0
    validations_far_worse = 0  # in a row
    last_is_worse = False
    solved_step: int | None = None  # when the score reached target_score

    def update(self, step: int, validation: Metrics, score: float | None, model: Model, settings: Settings) -> None:
        """`score` is the one that decides, or None where the loss does."""
        shortfall = -(score or 0.0), validation.loss
        items = torch.tensor(validation.shortfalls, dtype=torch.float32)
        if step > 0:  # loaded weights are also validated before the first step
            self.validations += 1
        self.validations_since += 1
        if self.shortfall is None or shortfall < self.shortfall:
            self.step, self.progress, self.validations_since = step, model.config.training_progress, 0
            self.shortfall, self.items = shortfall, items
            if settings.keep_best or settings.early_stopping:
                self.weights = {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}
        self.last_is_worse = self.is_better_than(items, standard_errors=2, margin=0)
        is_far_worse = self.is_better_than(items, standard_errors=3, margin=0.03)
        self.validations_far_worse = self.validations_far_worse + 1 if is_far_worse else 0
        if score is not None and settings.target_score is not None and score >= settings.target_score:
            self.solved_step = step

    def is_better_than(self, items: Tensor, standard_errors: float, margin: float) -> bool:
        """Item by item: by so many standard errors, plus the fraction `margin` of the best's own error."""
        if self.items is None or self.items.shape != items.shape or len(items) < 2:
            return False
        differences = items - self.items
        standard_error = differences.std() / math.sqrt(len(items))
        return bool(differences.mean() > standard_errors * standard_error + margin * self.items.mean())

    def should_stop(self, step: int, progress: float, settings: Settings) -> bool:
        is_solved = self.solved_step is not None
        has_plateaued = self.validations_since >= (settings.early_stopping or math.inf)
        # Noise at a high learning rate passes with the decay, so a run must stay far worse for a fifth of its length.
        steps_since_best = step - self.step
        progress_since_best = progress * steps_since_best / max(1, step)
        is_overfitting = settings.keep_best and self.validations_far_worse >= 3 and progress_since_best >= 0.2
        return is_solved or has_plateaued or is_overfitting

    def should_be_restored(self, step: int, settings: Settings) -> bool:
        """The last weights stay, unless they are worse beyond noise, or no better than those that were loaded."""
        loaded_weights_are_best = self.step == 0
        has_cause = bool(settings.early_stopping) or self.last_is_worse or loaded_weights_are_best
        return self.weights is not None and self.step < step and has_cause


def score_test_split(model: Model, task: Task, machine: Machine) -> Tested:
    """The test split, and each of its files if it has several."""
    files = {name: evaluate(model, task, split, machine) for split, name in task.get_test_splits().items()}
    metrics = evaluate(model, task, "test", machine)
    return build_test_result(metrics, task, files).model_copy(update=compute_diagnostics(model, task, metrics))


# From Python. Keywords override hyperparams.py, a preset or a config file, as key=value does on the command line.


def train(preset: str | None = None, config: str | None = None, **overrides: object) -> Result:
    """train(attention_type=Mine, epochs=50)["test_loss"]"""
    settings = Config.open(preset, config).build_settings(overrides)
    with pin_run_code(settings):
        reject_leaks(settings)
        return run(settings)


def test(name: str, preset: str | None = None, config: str | None = None, **overrides: object) -> Tested:
    """Score a run, a saved model or a Hub id."""

    def score(model: Model, task: Task, machine: Machine) -> Tested:
        require_no_leak(task.settings)  # a leak may begin only past the length that was trained
        return score_test_split(model, task, machine)

    return test_saved(str(name), Config.open(preset, config), overrides, score)


def compare(preset: str | None = None, config: str | None = None, **keywords: object) -> Report:
    """compare(attention_type=["actual", Mine], seeds=3).per_seed"""
    return compare_keywords(Config.open(preset, config), keywords)


def judge(*attentions: object, preset: str | None = None, config: str | None = None, **overrides: object) -> Scorecard:
    """judge(Mine): every experiment, and one verdict."""
    return judge_attentions(list(attentions), Config.open(preset, config), overrides)


def swap_attention[T: nn.Module](model: T, attention: object, **settings: object) -> T:
    """swap_attention(AutoModelForCausalLM.from_pretrained(name), Mine), in place, for your own script."""
    swap_in_place(model, attention, settings)
    return model


if __name__ == "__main__":
    dispatch(train, test, run)
