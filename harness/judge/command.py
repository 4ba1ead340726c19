"""`judge`: `check`, then the experiments until each has an answer, then one verdict for each idea.

All runs are stored in one directory, so the next idea reuses the baseline's, and the same command resumes.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.check.command import collect_findings
from harness.code.archive import archive_user_code
from harness.code.class_source import replace_classes_with_names
from harness.code.core import require_unedited
from harness.code.user_code import pin_user_code, read_user_codes
from harness.compare.design import Sweeps
from harness.config.loader import Config
from harness.config.recipes import Values
from harness.errors import UserError
from harness.judge import standing, wording
from harness.judge.agreement import describe_rank_correlation
from harness.judge.evaluation import Evaluation, Plan
from harness.judge.experiments import Experiment, build_experiments, build_transplant
from harness.judge.ideas import Idea, build_baseline, build_ideas
from harness.judge.request import JudgeRequest, parse_judge_request
from harness.judge.scorecard import SCORECARD_JSON, Entry, Scorecard, read_entries
from harness.judge.trial import Runner, run_concurrently
from harness.launch.job_factory import JobFactory
from harness.launch.launcher import Launcher
from harness.report import figures
from harness.report.formats import embed_image
from harness.report.publish import render_figure
from harness.report.report import Report
from harness.report.statistics import Verdict
from harness.run.directory import lock_directory
from harness.run.plots import render_png, save_figure
from harness.run.setup import Setup
from harness.terminal import format_count

DOES_NOT_FIT = "it does not fit the language run, being causal only or a list for another number of layers"
# The interval covers the variance between seeds, not that of the test sample. Under these sizes the second dominates.
MIN_TEST_TOKENS, MIN_TEST_EXAMPLES = 2000, 200


def judge_attentions(
    attentions: Sequence[object], config: Config, overrides: Values, command: str = "", sweeps: Sweeps | None = None
) -> Scorecard:
    require_unedited()
    sweeps = dict(sweeps or {})
    attentions = list(map(replace_classes_with_names, [*attentions, *sweeps.pop("attention_type", [])]))
    request = parse_judge_request(config, overrides, sweeps)
    baseline = build_baseline(request)
    ideas = build_ideas(attentions, request, baseline)
    directory = Path(str(request.arguments.get("run_dir") or "runs/judge")).expanduser()
    experiments = build_experiments(config, request.overrides, request.budget)
    classes = {name for experiment in experiments for name in experiment.build_settings().get_user_classes()}
    classes |= {name for idea in [baseline, *ideas] for name in idea.get_variants() if ":" in name}
    with (
        lock_directory(directory),
        pin_user_code(read_user_codes(classes)),
        Launcher(request.options, directory) as launcher,
    ):
        runner = Runner(JobFactory(request.options), launcher, directory)
        plan = build_plan(request, runner, baseline, experiments, len(ideas))
        card = Scorecard(directory, command, read_entries(directory / SCORECARD_JSON), [idea.name for idea in ideas])
        print(f"Judging in {directory}. If stopped, the same command resumes.", flush=True)
        if (primary := experiments[0]).config.path != config.path:
            print(
                f"The language runs are --preset {primary.config.path.stem}. {config.path.name} gives them only the "
                "attention, the seed and the device; to change anything else, add key=value.",
                flush=True,
            )
        rejected = screen_ideas(plan, ideas)
        evaluations = [Evaluation(plan, idea) for idea in ideas if idea.name not in rejected]
        for jobs in run_concurrently(evaluation.run() for evaluation in evaluations):
            launcher.run(sorted(jobs, key=lambda job: -job.flops), quietly=True)  # short jobs fill the gaps at the end
        for evaluation in evaluations:
            card.entries[evaluation.idea.name] = evaluation.build_entry()
            for trial in evaluation.get_all_trials():
                trial.write_study()
        card.entries |= rejected
        card.command = archive_user_code(command, classes, directory)
    write_scorecard(card, plan, evaluations)
    print(f"\n{card.format_text()}")
    raise_for_failures(card, evaluations)
    return card


def build_plan(
    request: JudgeRequest, runner: Runner, baseline: Idea, experiments: list[Experiment], idea_count: int
) -> Plan:
    """Refuses data that cannot carry the experiments, and leaves out secondary ones that cannot run."""
    plan = Plan(request, runner, baseline, [], None, idea_count)
    for experiment in experiments[:1] if request.is_first_look else experiments:
        setup = runner.factory.prepare(experiment.build_settings())[0]
        problem = None if experiment.is_probe else explain_small_test_split(setup)
        if problem and experiment is experiments[0]:
            raise UserError(f"{problem}; give more data, a test_dataset, or a higher held_out_share or test_epochs")
        if problem:
            plan.notes.append(f"{experiment.name.capitalize()} is left out: {problem}.")
        else:
            plan.experiments.append(experiment)
        if experiment is experiments[0]:
            plan.notes.append(f"The data of {experiment.name}: {'. '.join(setup.format_data_summary())}.")
    for scale in request.scales or []:
        if problem := plan.explain_unusable_scale(scale):
            raise UserError(f"scale={scale} cannot be judged: {problem}")
    if not request.is_first_look:
        try:
            transplant = build_transplant(request.config, request.overrides)
            runner.prepare_settings(transplant, {})
            plan.transplant = transplant
        except UserError as error:
            plan.notes.append(f"The transplant is left out: {error}")
    return plan


def explain_small_test_split(setup: Setup) -> str | None:
    chunks = setup.task.get_held_out("test", 256)
    count, minimum, unit = sum(len(chunk.ids) for chunk in chunks), MIN_TEST_EXAMPLES, "examples"
    if setup.task.judged_by == "loss":
        count = sum(int(np.count_nonzero(chunk.weights)) for chunk in chunks)
        minimum, unit = MIN_TEST_TOKENS, "scored tokens"
    return f"the test split has {count:,} {unit}, and a verdict needs {minimum:,}" if count < minimum else None


def screen_ideas(plan: Plan, ideas: list[Idea]) -> dict[str, Entry]:
    """The entries of the ideas that cannot be trained."""
    if plan.baseline.name != "actual" and (fault := find_fault(plan, plan.baseline)):
        raise UserError(f"the baseline {plan.baseline.name} fails `check`: {fault}")
    rejected = {}
    for idea in ideas:
        if not plan.fits(plan.experiments[0], idea):
            rejected[idea.name] = Entry(verdict=Verdict.CANNOT_TELL, summary=f"It was not trained: {DOES_NOT_FIT}.")
        elif fault := find_fault(plan, idea):
            rejected[idea.name] = Entry(verdict=Verdict.BROKEN, summary=f"It fails `check`. {fault}.")
    if [entry.verdict for entry in rejected.values()] == [Verdict.CANNOT_TELL] * len(ideas):
        raise UserError(f"{wording.join_words(list(rejected))}: {DOES_NOT_FIT}")
    if passed := [idea.name for idea in ideas if idea.name not in rejected]:
        print(f"`check` found no fault in {wording.join_words(passed)}.", flush=True)
    return rejected


def find_fault(plan: Plan, idea: Idea) -> str | None:
    """Every point of a sweep is checked, since a leak would win on validation."""
    for point in idea.candidates or [{}]:
        settings = plan.experiments[0].build_settings(idea.values, idea.shared_values, point)
        if settings.get_user_variants() and (faults := collect_findings(settings, plan.runner.launcher).get_failures()):
            return "; ".join(f"{check}: {fault}" for check, fault in faults.items())
    return None


def write_scorecard(card: Scorecard, plan: Plan, evaluations: list[Evaluation]) -> None:
    trials = [trial for evaluation in evaluations for trial in evaluation.get_all_trials()]
    notes = [*wording.format_baseline_figures(trials), *(note for each in evaluations for note in each.notes)]
    correlation = describe_rank_correlation({name: entry.get_regret() for name, entry in card.entries.items()})
    card.notes = list(dict.fromkeys([*notes, *plan.notes, *correlation]))
    images = []
    if figure := standing.plot_gain_against_cost(card.entries, card.judged):
        png = save_figure(figure, card.directory / "scorecard.png").read_bytes()
        images.append(embed_image(png, "Each idea's gain against its cost"))
    if evaluations:
        primary_trials = [evaluation.trials[0] for evaluation in evaluations]
        report = Report(primary_trials[0].study, [trial.row for trial in primary_trials], gains=[])
        plots = {"breakdown": figures.plot_breakdown, "difference-curves": figures.plot_difference_curves}
        images += [render_figure(name, render_png(figure)) for name, plot in plots.items() if (figure := plot(report))]
    card.write(images)


def raise_for_failures(card: Scorecard, evaluations: list[Evaluation]) -> None:
    for name in card.judged:
        if card[name].verdict == Verdict.BROKEN:
            raise UserError(f"{name} did not pass `check`")
    trials = [trial for evaluation in evaluations for trial in evaluation.get_all_trials()]
    if failures := list({failure.directory: failure for trial in trials for failure in trial.get_failures()}.values()):
        first = failures[0]
        raise UserError(f"{format_count(len(failures), 'run')} failed; the first, in {first.directory}: {first.error}")
