"""How ideas rank among the catalogue, whose figures are shipped."""

from itertools import product
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from harness.config.catalogue import CATALOGUE_DIRECTORY
from harness.files import read_json
from harness.judge.scorecard import Entry
from harness.report.statistics import Verdict
from harness.run.plots import COLORS, apply_style

CATALOGUE_EXPERIMENT = "causal code"
VERDICT_STYLES = {
    Verdict.BETTER: ("better", COLORS[0]),
    Verdict.WORSE: ("worse", COLORS[1]),
    Verdict.MIXED: ("mixed", COLORS[3]),
}
UNDECIDED_STYLE, CATALOGUE_STYLE = ("the same, or no verdict", "black"), ("the catalogue", "#9a9a9a")


class CatalogueFigures(NamedTuple):
    """A published attention against the dot product in CATALOGUE_EXPERIMENT, on a CPU."""

    time: float
    difference: float


def get_primary_name(entry: Entry) -> str:
    return next(iter(entry.experiments), "")


def read_catalogue_figures() -> dict[str, CatalogueFigures]:
    stored = read_json(CATALOGUE_DIRECTORY / "catalogue.json")
    return {name: CatalogueFigures(**values) for name, values in stored.items()}


def read_comparable_catalogue(entry: Entry) -> dict[str, CatalogueFigures]:
    """Empty unless `entry` comes from the recipe and the baseline that the catalogue was measured with."""
    is_comparable = entry.has_shipped_recipe and get_primary_name(entry) == CATALOGUE_EXPERIMENT
    return read_catalogue_figures() if is_comparable else {}


def describe_catalogue_rank(name: str, entry: Entry) -> str:
    differences = {other: each.difference for other, each in read_comparable_catalogue(entry).items() if other != name}
    if not differences or entry.get_regret() == np.inf:
        return ""
    ranking = sorted(differences, key=differences.__getitem__)
    rank = sum(difference < entry.get_regret() for difference in differences.values())
    neighbours = [f"behind {ranking[rank - 1]}"] if rank else []
    neighbours += [f"ahead of {ranking[rank]}"] if rank < len(ranking) else []
    return f"In the catalogue it comes {' and '.join(neighbours)}."


@apply_style
def plot_gain_against_cost(entries: dict[str, Entry], judged: list[str]) -> Figure | None:
    """The ideas just `judged` are highlighted, among the comparable entries and the catalogue."""
    entries = {name: each for name, each in entries.items() if each.time and each.get_regret() < np.inf}
    if (latest := next((entries[name] for name in judged if name in entries), None)) is None:
        return None
    entries = {name: each for name, each in entries.items() if each.baseline_runs == latest.baseline_runs}
    experiment = get_primary_name(latest)
    # A ratio of times does not carry over from a CPU to a GPU.
    catalogue = read_comparable_catalogue(latest) if latest.machine.startswith("cpu") else {}
    points = {name: (entry.time or 1, entry.get_regret()) for name, entry in entries.items()}
    points |= {name: figures for name, figures in catalogue.items() if name not in entries}

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="time of a step, relative to the baseline's")
    axes.set_yscale("symlog", linthresh=0.1, linscale=2.5)
    is_score = latest.experiments[experiment].higher_is_better
    quantity = "the baseline's score minus the idea's" if is_score else "test loss minus the baseline's, in nats"
    axes.set_ylabel(f"{experiment}: {quantity} (lower is better)")
    legend, text_colors = {}, {}
    for name, (time, regret) in points.items():
        label, color = CATALOGUE_STYLE
        if name in entries:
            label, color = VERDICT_STYLES.get(entries[name].verdict, UNDECIDED_STYLE)
            figures = entries[name].experiments[experiment]
            interval = [figures.to_regret(end) for end in figures.interval or ()]
            axes.plot([time] * len(interval), interval, color=color, linewidth=1.2, alpha=0.6)
        marker, size = ("D", 8) if name in judged else ("o", 4)
        (legend[label],) = axes.plot(time, regret, marker, color=color, markersize=size)
        text_colors[name] = color if name in entries else "#666666"
    times = [1, *(time for time, _ in points.values())]
    axes.set_xlim(min(times) / 1.2, max(times) * 1.25)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -0.03), max(high, 0.03))
    set_plain_ticks(axes)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    labels = [
        axes.annotate(name, point, (0, 0), textcoords="offset points", va="center", color=text_colors[name], fontsize=8)
        for name, point in points.items()
    ]
    for label_text in labels:
        if label_text.get_text() in judged:
            label_text.set(fontsize=10, fontweight="bold")
    position_labels(figure, labels)
    return figure


def set_plain_ticks(axes: Axes) -> None:
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    times = [each for each in (0.5, 0.8, 1, 1.2, 1.5, 2, 3, 5, 10, 20, 50) if left <= each <= right]
    sizes = (0.025, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2)
    gaps = [each for each in (0, *sizes, *(-size for size in sizes)) if low <= each <= high]
    axes.set_xticks(times, [f"{each:g}x" for each in times])
    axes.set_yticks(gaps, [f"{each:+g}" if each else "0" for each in gaps])
    axes.minorticks_off()


def position_labels(figure: Figure, labels: list[Annotation]) -> None:
    """Moves each label to the first offset from its point that overlaps no other label, no point and not y = 0."""
    axes = figure.axes[0]
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    points = axes.transData.transform([label.xy for label in labels])
    occupied = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in points]
    occupied.append(Bbox.from_bounds(0, axes.transData.transform((1, 0))[1], figure.bbox.width, 1))
    for label in labels:
        for y_offset, x_offset in product((0, -3, 3, -7, 7, -11, 11, -17, 17), (7, -7)):
            label.set(position=(x_offset, y_offset), ha="left" if x_offset > 0 else "right")
            if not label.get_window_extent().count_overlaps(occupied):
                break
        occupied.append(label.get_window_extent())
        if abs(y_offset) > 7:  # too far to tell which point it names
            line = {"arrowstyle": "-", "color": label.get_color(), "linewidth": 0.5, "shrinkA": 1, "shrinkB": 2}
            axes.annotate("", label.xy, (x_offset, y_offset), textcoords="offset points", arrowprops=line)
