import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from harness.report import formats
from harness.report.ladder import estimate_multiplier
from harness.report.publish import build_paper_table
from harness.report.report import Report
from harness.report.rows import Failure
from harness.report.statistics import Comparison, Verdict, apply_holm_correction
from harness.report.study import Study
from tests.studies import build_rows, result


def build_accuracy_results(*values, rows=1000):
    fields = {"judged_by": "test_accuracy", "context_free_loss": None, "majority_accuracy": 0.2, "test_rows": rows}
    return [result(1.0, test_accuracy=value, **fields) for value in values]


def test_interval_and_p_are_scipys_paired_ones():
    a, b = [4.0, 4.5, 3.9, 4.2], [4.1, 4.62, 3.97, 4.33]
    row, expected = build_rows(b=b, a=a)[1], ttest_rel(a, b)
    assert row.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert row.comparison.p_value == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(
    ("arm", "baseline", "expected"),
    [
        ([3.9, 4.41, 3.8], [4.0, 4.5, 3.9], "better"),
        ([4.1, 4.61, 4.0], [4.0, 4.5, 3.9], "worse"),
        ([4.1, 4.3, 3.9], [4.0, 4.5, 3.9], "cannot tell"),
        ([4.004, 4.496, 3.9], [4.0, 4.5, 3.9], "the same, within ±0.010"),
        ([4.008, 4.508, 3.908], [4.0, 4.5, 3.9], "the same, within ±0.010"),  # however sure
        ([4.02, 4.5, 3.89], [4.0, 4.5, 3.9], "cannot tell"),
        ([4.0, 4.5], [4.0, 4.5], "the same, within ±0.000"),
        ([4.0 + 1e-6] * 5, [4.0] * 5, "the same, within ±0.001"),
        (build_accuracy_results(1, 1, rows=20), build_accuracy_results(1, 1, rows=20), "the same, within ±0.000"),
        (build_accuracy_results(1, 1, 1), build_accuracy_results(0.5, 0.5, 0.5), "better"),
        (build_accuracy_results(1, 1, 1), build_accuracy_results(0.999, 0.999, 0.999), "the same, within ±0.003"),
        ([3.0], [4.0], "no verdict: one seed"),
        ([5.95, 5.96], [6.05, 6.06], "no verdict: neither learned"),
        ([result(3.0, test_fingerprint="other")] * 2, [4.0, 4.1], "not comparable: different test tokens"),
    ],
)
def test_verdicts(arm, baseline, expected):
    assert build_rows(baseline=baseline, arm=arm)[1].format_verdict() == expected


def test_holm_on_worked_example():
    comparisons = [
        Comparison(Verdict.CANNOT_TELL, p_value=p, verdict_if_significant=Verdict.BETTER)
        for p in (0.01, 0.04, 0.03, 0.005)
    ]
    apply_holm_correction(comparisons)
    assert [each.p_value for each in comparisons] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [each.verdict == Verdict.BETTER for each in comparisons] == [True, False, False, True]


def test_six_equal_arms_get_false_verdict_in_at_most_one_study_of_twenty():
    generator, study_count = np.random.default_rng(0), 2000
    false_count = uncorrected_count = 0
    for _ in range(study_count):
        losses = 4 + generator.normal(0, 0.05, 5) + generator.normal(0, 0.03, (6, 5))  # by seed, and by run
        rows = build_rows(**{f"arm {index}": own.tolist() for index, own in enumerate(losses)})[1:]
        false_count += any(row.verdict in (Verdict.BETTER, Verdict.WORSE) for row in rows)
        uncorrected_count += any(row.interval[0] * row.interval[1] > 0 for row in rows)
    print(f"false verdicts: {false_count / study_count:.1%}, uncorrected: {uncorrected_count / study_count:.1%}")
    assert binomtest(false_count, study_count, 0.05, alternative="greater").pvalue > 0.05
    assert uncorrected_count / study_count > 0.15


def test_floor_that_ties_is_reported_first_and_qualifies_win():
    actual, winner = [4.0, 4.1, 4.2], [3.7, 3.81, 3.9]
    insensitive = Report(Study(directory="."), build_rows(actual=actual, mine=winner, floor=[4.01, 4.08, 4.21]), [])
    assert insensitive.format_text().startswith("This experiment cannot see what attention scores add")
    assert all(name in insensitive.build_notes()[0] for name in ("--preset recall", "--preset code", "judge"))
    assert "not shown to come from its scores" in insensitive.rows[1].format_remarks()
    sensitive = Report(Study(directory="."), build_rows(actual=actual, mine=winner, floor=[5.0, 5.11, 5.19]), [])
    assert sensitive.format_text().startswith(
        "The gap between the floor (an attention with no scores) and actual is 1.000 in test loss"
    )
    assert "cannot see" not in sensitive.format_text() and "scores" not in sensitive.build_sentences()[0]


def test_not_learning_comes_with_its_threshold_and_advice():
    (note,) = Report(Study(directory="."), build_rows(actual=[4.0, 4.1], mine=[5.95, 4.0]), []).build_notes()
    assert (
        "1 of 4 runs did not learn" in note and "0.1 nats under the unigram loss of 6.000" in note and "epochs" in note
    )


def test_fraction_of_gap_that_loaded_weights_close():
    def build_results(before, after):
        return [result(after, start_test_loss=before)]

    report = Report(
        Study(directory="."),
        build_rows(actual=build_results(2, 2), mine=build_results(3, 2.2), floor=build_results(7, 4)),
        [],
    )
    assert report.build_columns()["gap closed before"] == ["100.0%", "80.0%", "0.0%"]
    assert report.build_columns()["gap closed after"] == ["100.0%", "90.0%", "0.0%"]


def build_scaling_runs(gain, generator=None, seeds=5):
    """Runs on loss = 2 + 300 / compute^0.2, with `gain` times the use of their compute."""
    compute = np.tile([1e11, 1e12, 1e13], (seeds, 1))
    noise = generator.normal(0, 0.01, compute.shape) if generator else 0
    return np.stack([compute, 2 + 300 * (gain * compute) ** -0.2 + noise], axis=-1)


@pytest.mark.parametrize(
    ("gain", "trend"),
    [([1, 1, 1], "no trend shown"), ([1.5] * 3, "no trend shown"), ([2, 1.5, 1.125], "fades"), ([0.5, 1, 2], "grows")],
)
def test_multiplier_recovers_known_gain(gain, trend):
    multiplier = estimate_multiplier(build_scaling_runs(np.array(gain)), build_scaling_runs(1))
    assert multiplier.by_rung == pytest.approx(gain, rel=0.002)
    assert multiplier.growth.value == pytest.approx(gain[1] / gain[0], rel=0.002) and multiplier.get_trend() == trend


def test_multipliers_interval_covers_truth():
    generator = np.random.default_rng(0)
    intervals = [
        estimate_multiplier(build_scaling_runs(1.5, generator), build_scaling_runs(1, generator)).overall.interval
        for _ in range(200)
    ]
    assert 0.9 <= np.mean([low < 1.5 < high for low, high in intervals]) < 1
    assert np.median([high / low for low, high in intervals]) < 1.15


def test_no_multiplier_is_read_far_beyond_baseline_or_from_one_that_does_not_improve():
    assert estimate_multiplier(build_scaling_runs(50), build_scaling_runs(1)) is None
    assert estimate_multiplier(build_scaling_runs(1), build_scaling_runs(np.array([1, 1, 0.01]))) is None


def build_probe_results(*steps):
    """None is a seed that stayed at chance accuracy."""
    fields = {"judged_by": "test_accuracy", "context_free_loss": None, "steps": 600}
    return [result(1.0, test_accuracy=0.99 if step else 0.12, solved_step=step, **fields) for step in steps]


@pytest.mark.parametrize(
    ("arm", "baseline", "expected"),
    [
        ([100] * 5, [None] * 5, "better"),
        ([100, 125, 100, 75, 100], [300, 350, 250, None, 275], "better"),
        ([None] * 5, [300, 350, 250, 400, 275], "worse"),
        ([200] * 5, [225] * 5, "the same"),  # sure, and too small to matter
        ([None] * 5, [None] * 5, "the same"),
        (
            [100] * 3,
            [None] * 3,
            "cannot tell",
        ),  # Student's t is certain of this, which happens by chance one time in 32
    ],
)
def test_solving_is_judged_by_rank(arm, baseline, expected):
    assert (
        build_rows(has_target=True, baseline=build_probe_results(*baseline), arm=build_probe_results(*arm))[
            1
        ].format_verdict()
        == expected
    )


def test_seeds_that_survive_failure_get_no_verdict_in_any_table():
    rows = build_rows(actual=[4.0, 4.5, 3.9], mine=[4.0, 4.5])
    rows[1].failures, rows[1].planned_seed_count = [Failure("mine", 2, "", "the loss is no longer finite")], 3
    rows[1].compare()
    assert rows[1].format_verdict() == "no verdict: a seed failed"
    latex = formats.format_latex(build_paper_table(Report(Study(directory="."), rows, [])))
    assert "1 of 3 failed" in latex and "no verdict: a seed failed" in latex


@pytest.mark.parametrize(
    ("repeated", "novel", "expected"),
    [
        (
            -0.4,
            0.0,
            "largest on repeated tokens: -0.400 on the 25% that repeat a visible bigram (most at distance 4-7)",
        ),
        (0.0, 0.2, "loss is largest on novel tokens: +0.000 on the 25% that repeat a visible bigram, and +0.200"),
        (0.06, 0.05, "loss is spread over all tokens"),
    ],
)
def test_report_locates_difference(repeated, novel, expected):
    def build_results(repeated, novel):
        fields = {"test_fraction_repeated": 0.25, "test_loss_repeated": 1 + repeated, "test_loss_novel": 4 + novel}
        distances = {"1-3": 1.0, "4-7": 1 + 2 * repeated}
        return [result(3.25 + 0.25 * repeated + 0.75 * novel, **fields, test_loss_by_distance=distances)] * 3

    rows = build_rows(actual=build_results(0, 0), mine=build_results(repeated, novel))
    assert expected in Report(Study(directory="."), rows, []).build_sentences()[0]
