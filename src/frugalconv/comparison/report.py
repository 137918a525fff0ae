"""Aggregates a comparison's metrics, and writes them as Markdown, CSV and a plot."""

import csv
import io
import re
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from frugalconv.cost import Cost
from frugalconv.runs.directory import RunDirectory
from frugalconv.tasks.plots import encode_png
from frugalconv.utils.metric_formats import METRIC_FORMATS, format_count

Row = dict[str, Any]  # One model on one dataset, by CSV column name.

_COUNT_COLUMNS = ("parameters", "multiplications", "additions", "comparisons")
_COST_HEADINGS = {name: name for name in _COUNT_COLUMNS} | {
    "unified": "Ω (θ = 10)",
    "latency_ms": "latency, ms",
}
_PLOTTED_COSTS = ("parameters", "unified", "latency_ms")
_AVERAGE_LABEL = "average across sets"
_MARKERS = "os^Dv"
_CAPTION = (
    "Test metrics, as mean ± standard deviation over {}. Costs are for one sample; latency is on this "
    "machine's CPU."
)
_FOLD_DESCRIPTION = "folds of the training split, each averaged over seeds"


class RunResult(NamedTuple):
    seed: int
    fold: int | None
    metrics: dict[str, Any]


def summarize_runs(results: list[RunResult], cost: Cost) -> Row:
    """Return each test metric's mean and sample standard deviation over folds, or else seeds; then costs."""
    replicates = defaultdict(list)
    for seed, fold, metrics in results:
        replicates[seed if fold is None else fold].append(metrics["test"])
    row: Row = {"seeds": len({result.seed for result in results})}
    if results[0].fold is not None:
        row["folds"] = len(replicates)
    for name in METRIC_FORMATS:
        if any(name in result.metrics["test"] for result in results):
            scores = (
                [test[name] for test in tests if test.get(name) is not None] for tests in replicates.values()
            )
            values = [statistics.fmean(seed_scores) for seed_scores in scores if seed_scores]
            row[name] = statistics.fmean(values) if values else None
            row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 else None
    row["epochs"] = results[0].metrics["epochs"]
    row |= {name: getattr(cost, name) for name in _COUNT_COLUMNS}
    return row | {"unified": cost.unified(), "latency_ms": 1e3 * (cost.latency or 0)}


def align_columns(rows: list[Row]) -> list[Row]:
    """Give all rows the same columns. A reused run of formats 1 to 3 has no majority baseline."""
    widest_row = max(rows, key=len)
    return [dict.fromkeys(widest_row) | row for row in rows]


def compute_average_rows(rows: list[Row]) -> list[Row]:
    """Return a row of means across datasets for each model that has a result on all of several datasets."""
    dataset_count, averages = len(_group_rows(rows, "data")), []
    for model, model_rows in _group_rows(rows, "model").items():
        if len(model_rows) == dataset_count > 1:
            average = dict.fromkeys(model_rows[0]) | {"data": _AVERAGE_LABEL, "model": model}
            for name in (*METRIC_FORMATS, *_COST_HEADINGS):
                if all(row.get(name) is not None for row in model_rows):
                    average[name] = statistics.fmean(row[name] for row in model_rows)
            averages.append(average)
    return averages


def write_report(directory: RunDirectory, rows: list[Row], primary_metric: str, footnotes: list[str]) -> str:
    """Write comparison.md, comparison.csv and comparison.png, and return the Markdown."""
    caption = _CAPTION.format(_FOLD_DESCRIPTION if "folds" in rows[0] else "seeds")
    paragraphs = [_format_markdown_table(rows), caption, *map(_escape_markdown, footnotes)]
    markdown = "\n\n".join(paragraphs) + "\n"
    directory.write_bytes("comparison.md", markdown.encode(errors="backslashreplace"))
    directory.write_bytes("comparison.csv", _format_csv(rows).encode("utf-8-sig", "backslashreplace"))
    directory.write_bytes("comparison.png", _plot_metric_against_costs(rows, primary_metric))
    return markdown


def _group_rows(rows: list[Row], column: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def _format_markdown_table(rows: list[Row]) -> str:
    columns = [name for name in rows[0] if not name.endswith("_std") and name != "runs"]
    lines = [
        [
            METRIC_FORMATS[name].heading if name in METRIC_FORMATS else _COST_HEADINGS.get(name, name)
            for name in columns
        ]
    ]
    lines += [[_format_markdown_cell(row, name) for name in columns] for row in rows]
    widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _format_markdown_cell(row: Row, column: str) -> str:
    if (value := row[column]) is None:
        return ""
    if column in METRIC_FORMATS:
        numbers = [number for number in (value, row[f"{column}_std"]) if number is not None]
        return " ± ".join(map(METRIC_FORMATS[column].format_number, numbers))
    if column in ("data", "model"):
        return _escape_markdown(value)
    if column == "latency_ms":
        return f"{value:.2f}"
    if column in _COST_HEADINGS and column != "parameters":
        return format_count(value)
    return f"{value:,.0f}"


def _escape_markdown(text: str) -> str:
    """Escape markup characters. An underscore inside a word is not markup."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _format_csv(rows: list[Row]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(_format_csv_cell, row.values()) for row in rows)
    return buffer.getvalue()


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would evaluate it as a formula.
    return value


def _plot_metric_against_costs(rows: list[Row], metric_name: str) -> bytes:
    """Return a PNG with one row of axes for each dataset and one column for each plotted cost."""
    datasets, models = _group_rows(rows, "data"), list(_group_rows(rows, "model"))
    metric, legend_handles = METRIC_FORMATS[metric_name], {}
    figure = Figure(figsize=(13, max(0.4 + 3 * len(datasets), 0.25 * len(models))), layout="constrained")
    grid = figure.subplots(len(datasets), len(_PLOTTED_COSTS), sharey="row", squeeze=False)
    for axes_row, (dataset, dataset_rows) in zip(grid, datasets.items(), strict=True):
        for axes, cost_name in zip(axes_row, _PLOTTED_COSTS, strict=True):
            for row in dataset_rows:
                marker_index, color_index = divmod(models.index(row["model"]), 10)
                std = row[f"{metric_name}_std"]
                legend_handles[row["model"]] = axes.errorbar(
                    row[cost_name],
                    metric.factor * row[metric_name],
                    metric.factor * std if std else None,
                    color=f"C{color_index}",
                    fmt=_MARKERS[marker_index % len(_MARKERS)],
                    capsize=3,
                )
            _configure_cost_axis(axes, cost_name, [row[cost_name] for row in dataset_rows])
        axes_row[0].set_ylabel(metric.heading)
        axes_row[0].set_title(dataset[-60:], loc="left", parse_math=False)
    legend = figure.legend(legend_handles.values(), legend_handles, loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return encode_png(figure)


def _configure_cost_axis(axes: Axes, cost_name: str, costs: list[float]) -> None:
    min_cost, max_cost = min(costs), max(costs)
    if max_cost < 1.5 * min_cost:
        ticks_per_decade = list(range(1, 10))
    elif max_cost < 50 * min_cost:
        ticks_per_decade = [1, 2, 5]
    else:
        ticks_per_decade = [1]
    axes.set(xlabel=_COST_HEADINGS[cost_name], xscale="log", xlim=(min_cost / 1.6, max_cost * 1.6))
    axes.xaxis.set(
        major_locator=LogLocator(subs=ticks_per_decade),
        major_formatter="{x:g}" if cost_name == "latency_ms" else EngFormatter(),
        minor_formatter=NullFormatter(),
    )
    axes.grid(alpha=0.3)
