"""A study's result: its rows, its tables, and what they mean in words."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from harness.config.recipes import Values
from harness.report import ladder
from harness.report.breakdown import describe_breakdown
from harness.report.formats import Table
from harness.report.ladder import Estimate, Gain
from harness.report.rows import Failure, Row, read_rows
from harness.report.statistics import Verdict
from harness.report.study import Study, describe_values
from harness.run.result import read_data_summary
from harness.terminal import format_count, format_table


def format_optional(template: str, *values: float | None) -> str:
    return "" if None in values else template.format(*values)


def describe_metric(metric: str) -> str:
    return metric.replace("_", " ")


def format_label(row: Row) -> str:
    notes = [*(["floor"] if row.is_floor else []), *([describe_values(row.chosen)] if row.chosen else [])]
    return f"{row.name} ({', '.join(notes)})" if notes else row.name


def format_multiplier(estimate: Estimate) -> str:
    return f"{estimate.value:.2f}x" + (
        format_optional(" ({:.2f} to {:.2f})", *estimate.interval) if estimate.interval else ""
    )


@dataclass(repr=False)
class Report:
    study: Study
    rows: list[Row]
    gains: list[Gain]  # of a ladder

    @classmethod
    def create(cls, study: Study) -> Report:
        rows = read_rows(study)
        return cls(study, rows, ladder.compute_gains(rows, study.ladder) if study.ladder else [])

    @property
    def directory(self) -> Path:
        return self.study.directory

    @property
    def per_seed(self) -> list[Values]:
        """A dict for each finished or failed run, ready for `pandas.DataFrame`."""
        runs: list[Values] = []
        for row in self.rows:
            arm_values = row.values | row.arm.matched | row.chosen
            for seed, result in row.results.items():
                scores = {key: value for key, value in result.to_dict().items() if not isinstance(value, dict | list)}
                difference = row.comparison.by_seed.get(seed)
                runs.append({"arm": row.name, "seed": seed, **arm_values, "difference": difference, **scores})
            runs += [{"arm": row.name, "seed": each.seed, **arm_values, "error": each.error} for each in row.failures]
        return runs

    def failures(self) -> list[Failure]:
        return [failure for row in self.rows for failure in row.failures]

    def get_metric_name(self) -> str:
        metrics = {row.metric for row in self.rows if row.results}
        return describe_metric(metrics.pop()) if len(metrics) == 1 else "test score"

    def build_columns(self) -> dict[str, list[str]]:
        """The cells under each heading. A column with nothing to show is left out."""
        rows = self.rows
        trained_rows = [] if self.study.only_tests else rows  # a test does not measure training throughput
        has_several_baselines = len({row.arm.baseline for row in rows}) > 1
        columns = {
            "arm": [format_label(row) for row in rows],
            "seeds": [str(len(row.results)) for row in rows],
            self.get_metric_name(): [format_optional("{:.3f}", row.score()) for row in rows],
            "judged by": [
                describe_metric(row.metric) if self.get_metric_name() == "test score" else "" for row in rows
            ],
            "against": [row.baseline.name if row.baseline and has_several_baselines else "" for row in rows],
            "difference": [format_optional("{:+.3f}", row.difference) for row in rows],
            "95% interval": [
                format_optional("{:+.3f} to {:+.3f}", *row.interval) if row.interval else "" for row in rows
            ],
            "solved": [
                f"{len(row.get_solved_steps())} of {len(row.results)}" if row.has_target else "" for row in rows
            ],
            "median steps to solve": [format_optional("{:,.0f}", row.get_median_solved_step()) for row in rows],
            "loss before": [format_optional("{:.3f}", row.get_mean("start_test_loss")) for row in rows],
            "gap closed before": [format_optional("{:.1%}", row.compute_gap_closed("start_test_loss")) for row in rows],
            "gap closed after": [format_optional("{:.1%}", row.compute_gap_closed("test_loss")) for row in rows],
            "parameters": [format_optional("{:,.0f}", row.get_mean("parameters")) for row in rows],
            "steps": [format_optional("{:,.0f}", row.get_mean("steps")) for row in rows],
            "tokens/s": [format_optional("{:,.0f}", row.get_mean("tokens_per_second")) for row in trained_rows],
            "verdict": [row.format_verdict() for row in rows],
            "remarks": [row.format_remarks() for row in rows],
        }
        return {heading: cells for heading, cells in columns.items() if any(cells)}

    def build_table(self) -> Table:
        return columns_to_table(self.build_columns())

    def build_ladder_table(self) -> Table:
        table = [["arm", "against", "in", "the baseline needs", "rung by rung", "factor per 10x compute", "trend"]]
        for gain in self.gains:
            cells = ["cannot be read from the baseline's curve", "", "", ""]
            if multiplier := gain.multiplier:
                rungs = ", ".join(f"{each:.2f}x" for each in multiplier.by_rung)
                cells = [
                    format_multiplier(multiplier.overall),
                    rungs,
                    format_multiplier(multiplier.growth),
                    multiplier.get_trend(),
                ]
            table.append([gain.name, gain.baseline, gain.measure, *cells])
        return table

    def build_length_table(self) -> Table:
        table = [["arm", "length", "loss on the same tokens", "microseconds a token", "kB a token"]]
        for name, points in self.study.lengths.items():
            for point in points:
                loss, microseconds = f"{fmean(point.losses.values()):.3f}", f"{1e6 * point.seconds_per_token:,.1f}"
                kilobytes = format_optional("{:,.1f}", point.bytes_per_token and point.bytes_per_token / 1e3)
                table.append([name, str(point.length), loss, microseconds, kilobytes])
        return table

    def build_tables(self) -> list[Table]:
        """The arms, and then a ladder or a length sweep if the study has one."""
        return [
            table for table in (self.build_table(), self.build_ladder_table(), self.build_length_table()) if table[1:]
        ]

    def build_summary(self) -> list[Values]:
        """A dict for each arm, with numbers in full."""
        means = (
            "test_loss_repeated",
            "test_loss_novel",
            "validation_loss",
            "validation_score",
            "parameters",
            "steps",
            "flops",
            "tokens_per_second",
        )
        return [
            {
                "arm": row.name,
                "chosen": describe_values(row.chosen),
                "seeds": len(row.results),
                "metric": row.metric,
                "mean": row.score(),
                "difference": row.difference,
                "low_95": row.interval[0] if row.interval else None,
                "high_95": row.interval[1] if row.interval else None,
                **{key: row.get_mean(key) for key in means},
                "verdict": row.format_verdict(),
                "remarks": row.format_remarks(),
                "baseline": row.baseline.name if row.baseline else None,
                "corrected_p": row.comparison.p_value,
                "solved": len(row.get_solved_steps()) if row.has_target else None,
                "median_solved_step": row.get_median_solved_step(),
                "start_test_loss": row.get_mean("start_test_loss"),
                "gap_closed_before": row.compute_gap_closed("start_test_loss"),
                "gap_closed_after": row.compute_gap_closed("test_loss"),
            }
            for row in self.rows
        ]

    def build_notes(self) -> list[str]:
        """What a reader must know before the table."""
        floors = [row for row in self.rows if row.is_floor and row.interval]
        notes = list(self.study.notes)
        if insensitive := [row for row in floors if row.is_insensitive()]:
            notes.append(describe_insensitivity(insensitive, everywhere=len(insensitive) == len(floors)))
        notes += [format_gap(row) for row in floors if row.verdict != Verdict.NEITHER_LEARNED]
        results = [(row, result) for row in self.rows if not row.is_floor for result in row.results.values()]
        if unlearned := [(row, reason) for row, result in results if (reason := result.explain_not_learned())]:
            row, reason = unlearned[0]
            floor_note = " (the floor's are not counted)" if any(each.is_floor for each in self.rows) else ""
            notes.append(
                f"{len(unlearned)} of {len(results)} runs did not learn{floor_note}. In one of {row.name}, {reason}. "
                "Try more epochs, or best_of=learning_rate."
            )
        if pending_count := sum(row.planned_seed_count - len(row.results) - len(row.failures) for row in self.rows):
            notes.append(f"The study is unfinished, with {format_count(pending_count, 'run')} still to come.")
        return notes

    def build_sentences(self) -> list[str]:
        rows = [row for row in self.rows if row.baseline and not row.is_floor]
        return [f"{row.format_sentence()} {self.locate_difference(row)}".strip() for row in rows]

    @staticmethod
    def locate_difference(row: Row) -> str:
        return describe_breakdown(row) if row.verdict in (Verdict.BETTER, Verdict.WORSE) else ""

    def describe_data(self) -> list[str]:
        """What the runs read, used and dropped: the lines of each baseline's data.txt, once each."""
        runs = [row.results[min(row.results)] for row in self.rows if row.results and not row.baseline]
        return list(dict.fromkeys(line for result in runs for line in read_data_summary(Path(result.directory))))

    def format_text(self) -> str:
        notes = "\n".join(textwrap.fill(note, 120, break_on_hyphens=False) for note in self.build_notes())
        locations = [f"{row.name}: {sentence}" for row in self.rows if (sentence := self.locate_difference(row))]
        parts = [
            notes,
            *map(format_table, self.build_tables()),
            "\n".join(locations),
            "\n".join(self.describe_data()),
        ]
        return "\n\n".join(filter(None, parts))

    __repr__ = format_text


def columns_to_table(columns: dict[str, list[str]]) -> Table:
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def describe_insensitivity(floors: list[Row], everywhere: bool) -> str:
    conditions = "; ".join(describe_values(row.arm.conditions) or row.name for row in floors)
    message = (
        f"This experiment cannot see what attention scores add{'' if everywhere else f' at {conditions}'}: "
        "the baseline cannot be shown to beat the floor, which has none. "
    )
    if any(row.verdict == Verdict.CANNOT_TELL for row in floors):
        message += "More seeds would narrow the interval. "
    if all(row.has_target for row in floors):  # it is a probe already
        return message + "Try more epochs or a lower level, --preset code, or the command judge."
    return message + "Experiments that can see scores: --preset code, --preset recall, and the command judge."


def format_gap(floor: Row) -> str:
    assert floor.baseline and floor.interval and floor.difference is not None
    sign = 1 if floor.metric == "test_loss" else -1
    low, high = sorted(sign * end for end in floor.interval)
    return (
        f"The gap between the floor (an attention with no scores) and {floor.baseline.name} is "
        f"{sign * floor.difference:.3f} in {describe_metric(floor.metric)} ({low:.3f} to {high:.3f})."
    )
