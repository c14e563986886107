"""The chart of how many times better than its peer each case is."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import Row

MET, MISSED, NO_TARGET = "#2a7ab0", "#c8553d", "#9aa5ad"
SUITES = (
    "handoff",
    "channels",
    "everyday",
    "store",
    "loader",
    "executor",
    "serving",
    "payloads",
    "pipelines",
    "ray_actors",
    "runtime",
)


def draw(suites: Mapping[str, Sequence[Row]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for name in SUITES for row in suites[name] if row.charted]
    ratios = [1 / row.cost for row in rows]
    figure = Figure((10, 1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        target = row.target.bound if row.target else 1
        colour = NO_TARGET if not row.target else MET if ratio >= target else MISSED
        axes.barh(place, ratio - 1, 0.7, left=1, color=colour)
        if row.target:
            axes.scatter(target, place, s=130, c="black", marker="|", zorder=3)
        text = f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.{1 if ratio >= 2 else 2}f}x"
        axes.text(1.06 * max(ratio, target), place, text, va="center")
    axes.set(xscale="log", xlim=(min(0.8, 0.9 * min(ratios)), 1.9 * max(ratios)))
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="times better than the peer; | is the target")
    axes.set_yticks(range(len(rows)), [f"{row.case}  ·  {row.peer_name}" for row in rows])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
