"""The chart that opens the report: each recorded cell, measured against published."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mdsdi.reporting.recorded import NOT_COMPARABLE, NOT_REPRODUCED, REPRODUCED, UNDECIDED, RecordedCell

COLOURS = {REPRODUCED: "#1a7f37", NOT_REPRODUCED: "#cf222e", UNDECIDED: "#9a6700", NOT_COMPARABLE: "#6e7781"}
# The axis of differences is linear this far from zero, so that intervals of one point and of fifty both show.
LINEAR_RANGE = 2
DIFFERENCE_TICKS = (-30, -10, -2, 0, 2, 10, 30)


def recorded_chart(cells: list[RecordedCell]) -> Figure:
    figure = Figure((10.5, 0.75 + 0.235 * len(cells)), layout="constrained")
    accuracies, differences = figure.subplots(1, 2, sharey=True, width_ratios=(4, 5))
    for line, cell in enumerate(cells):
        _draw_cell(accuracies, differences, line, cell)
    labels = [f"{cell.label}, {cell.title}, {cell.test_env} (n = {len(cell.accuracies)})" for cell in cells]
    accuracies.set_yticks(range(len(cells)), labels)
    accuracies.set(xlabel="held-out accuracy (%)", xlim=(0, 101), ylim=(len(cells) - 0.4, -0.6))
    published = Line2D([], [], color="black", marker="D", markersize=4, markerfacecolor="white", linestyle="")
    measured = Line2D([], [], color="black", marker="o", markersize=5, linestyle="")
    figure.legend([published, measured], ["published", "measured"], loc="lower left", ncols=2, frameon=False)
    differences.set_xscale("symlog", linthresh=LINEAR_RANGE, linscale=0.7)
    differences.set_xticks(DIFFERENCE_TICKS, [f"{tick:+}" if tick else "0" for tick in DIFFERENCE_TICKS])
    differences.set(xlabel="measured minus published, with its 95% interval", xlim=(-100, 100))
    differences.axvline(0, color="black", linewidth=0.8)
    for axes in (accuracies, differences):
        axes.minorticks_off()
        axes.grid(axis="y", color="#eaeef2")
    return figure


def _draw_cell(accuracies: Axes, differences: Axes, line: int, cell: RecordedCell) -> None:
    colour = COLOURS[cell.outcome]
    accuracies.errorbar(
        cell.published, line - 0.17, xerr=cell.published_spread, fmt="D", color="black", ms=4, mfc="white", lw=1
    )
    accuracies.errorbar(cell.mean, line + 0.17, xerr=cell.error, fmt="o", color=colour, ms=5, lw=1)
    differences.plot(cell.mean - cell.published, line, "o", color=colour, ms=5)
    if cell.judgement.interval:
        differences.plot(cell.judgement.interval, [line, line], color=colour, lw=2)
    remark = cell.judgement.verdict
    if cell.outcome == NOT_COMPARABLE:
        remark = f"no verdict: {cell.steps:,} steps" if "budget" in remark else "no verdict"
    differences.text(1.02, line, remark, color=colour, va="center", transform=differences.get_yaxis_transform())
