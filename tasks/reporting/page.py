"""A report as HTML, with its charts inline. All text from the user is escaped."""

import base64
import html
import io
import warnings
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tasks.reporting.figures import Figures, TaskFigures

_CHARTED_TASKS = 40
_BLUE, _GREY, _RED = "#2b6cb0", "#b8c2cc", "#c53030"
_STYLE = """
.taskcache { font: 15px/1.5 system-ui, sans-serif;
  max-width: 1150px; margin: 1.5em auto; padding: 0 1em }
.taskcache table { border-collapse: collapse; font-variant-numeric: tabular-nums;
  font-size: 14px; width: 100% }
.taskcache th, .taskcache td { padding: 3px 8px; text-align: right; border-bottom: 1px solid #8884 }
.taskcache th:first-child, .taskcache td:first-child { text-align: left; overflow-wrap: anywhere }
.taskcache .repeated { color: #c53030 }
.taskcache img { width: 550px; max-width: 100%; vertical-align: top; margin: 0 8px 16px 0 }
"""


def document(report: Figures) -> str:
    """A whole page."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>'
        f"{html.escape(report.name)}</title>"
    )
    return (
        "<!doctype html>\n<html"
        f' lang="en"><head>{head}</head><body>{fragment(report)}</body></html>\n'
    )


def fragment(report: Figures) -> str:
    """The page's content."""
    header, rows = report.table()
    shown = [column for column in range(len(header)) if any(row[column] for row in rows)]

    def cells(tag: str, row: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(row[column])}</{tag}>" for column in shown)

    marks = (' class="repeated"' if task.repeated else "" for task in report.tasks)
    body = "\n".join(
        f"<tr{mark}>{cells('td', row)}</tr>" for mark, row in zip(marks, rows, strict=True)
    )
    funnels = "".join(f"<pre>{html.escape(funnel)}</pre>" for funnel in report.funnels)
    cut = ""
    if len(rows) > _CHARTED_TASKS:
        cut = f"<p>The charts show the {_CHARTED_TASKS} largest shares.</p>"
    # The browser draws the text, so it does not matter which glyphs Matplotlib's own font has.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        charts = "".join(_image(axes) for axes in _charts(report))
    return (
        f'<style>{_STYLE}</style><div class="taskcache"><h1>{html.escape(report.name)}</h1>'
        f"<p>{html.escape(report.heading)}. {report.fill}</p>{cut}{charts}"
        f"<table><tr>{cells('th', header)}</tr>\n{body}</table>{funnels}</div>"
    )


def _charts(report: Figures) -> Iterator[Axes]:
    tasks = sorted(report.tasks, key=lambda task: -task.token_share)[:_CHARTED_TASKS]
    rows = np.arange(len(tasks))
    total = sum(task.tokens or 0 for task in report.tasks) or 1
    axes = _axes("Natural size against share of tokens", tasks)
    axes.barh(
        rows - 0.2,
        [(task.tokens or 0) / total for task in tasks],
        0.4,
        color=_GREY,
        label="natural size",
    )
    axes.barh(
        rows + 0.2, [task.token_share for task in tasks], 0.4, color=_BLUE, label="share delivered"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right", frameon=False)
    yield axes
    if report.budget:
        axes = _axes("Epochs seen", tasks)
        bars = axes.barh(
            rows,
            [task.epochs or 0 for task in tasks],
            color=[_RED if t.repeated else _BLUE for t in tasks],
        )
        axes.bar_label(bars, fmt="{:,.1f}", padding=2, fontsize=8)
        axes.margins(x=0.1)
        yield axes
    for feature in report.sequence_length:
        axes = _axes(f"Lengths of {feature}, in tokens", tasks)
        histograms = [task.lengths.get(feature, [1]) for task in tasks]
        for row, counts in enumerate(histograms):
            heights = -0.85 * np.array(counts) / max(counts)
            axes.bar(np.arange(len(counts)), heights, 0.94, row + 0.45, align="edge", color=_BLUE)
        edges = range(max(map(len, histograms)) + 1)
        axes.set_xticks(edges, [f"{2**edge:,}" for edge in edges], fontsize=8)
        yield axes


def _axes(title: str, tasks: list[TaskFigures]) -> Axes:
    axes = Figure(figsize=(6, 1.2 + 0.2 * max(len(tasks), 6)), layout="constrained").subplots()
    axes.set_title(title, loc="left")
    axes.set_yticks(
        range(len(tasks)),
        [task.name if len(task.name) <= 32 else "…" + task.name[-31:] for task in tasks],
    )
    axes.set_ylim(len(tasks) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Axes) -> str:
    picture = io.BytesIO()
    axes.figure.savefig(picture, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    data = base64.b64encode(picture.getvalue()).decode()
    return (
        f'<img alt="{html.escape(axes.get_title("left"))}" src="data:image/svg+xml;base64,{data}">'
    )
