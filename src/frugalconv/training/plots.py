"""The training curves of a run, as PNG bytes."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from frugalconv.tasks.plots import encode_png
from frugalconv.utils.metric_formats import METRIC_FORMATS


def plot_curves(history: list[dict[str, float]], primary_metric: str, best_epoch: int) -> bytes:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    metrics = ["loss"]
    if any(column.endswith(primary_metric) for column in history[0]):
        metrics.append(primary_metric)
    epochs = [row["epoch"] for row in history]
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for split, label, color in (("train", "training", "C0"), ("val", "validation", "C1")):
            if (column := f"{split}_{metric}") in history[0]:
                axes.plot(epochs, [row[column] for row in history], color, marker=".", label=label)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="saved weights")
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if metric_format := METRIC_FORMATS.get(metric):
            axes.set_ylabel(metric_format.heading)
            axes.yaxis.set_major_formatter(
                lambda value, _, factor=metric_format.factor: f"{value * factor:g}"
            )
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    return encode_png(figure)
