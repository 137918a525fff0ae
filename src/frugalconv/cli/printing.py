"""Prints command results to standard output."""

import json
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from frugalconv.utils.metric_formats import METRIC_FORMATS, format_count

if TYPE_CHECKING:
    from frugalconv.comparison.api import Comparison


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_json_list(items: Iterable[Any]) -> None:
    """Stream `items` as a JSON array. Nothing is printed if producing the first item raises."""
    separator = "["
    for item in items:
        print(separator, json.dumps(item), sep="\n  ", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def print_metrics(metrics: dict[str, Any]) -> None:
    for split in ("val", "test"):
        if values := metrics.get(split):
            cells = [
                f"{metric.label} {metric.format_with_unit(values[name])}"
                for name, metric in METRIC_FORMATS.items()
                if values.get(name) is not None
            ]
            print(f"{split} ({values['samples']:,} samples): {'  '.join(cells)}")
            if missing := values.get("missing_classes"):
                names = _escape_control_characters(", ".join(missing[:10]))
                print(f"  no samples of {len(missing)} class(es), which lowers the macro averages: {names}")
    if (fraction := metrics["test"].get("saturated_fraction")) is not None:
        print(f"saturated: {fraction:.4%} of the int16 layers' input values")
    if scale := metrics["test"].get("scale"):
        print(f"at x{scale} (MATLAB bicubic), on BT.601 luminance with a {scale}-pixel border cropped")


def print_comparison(comparison: "Comparison") -> None:
    print(comparison.table)
    for row in comparison.rows:
        if row["runs"]:  # Average rows have no runs.
            print(f"{row['model']} on {row['data']}:", *(comparison.path / name for name in row["runs"]))
    print(f"table and plot: {comparison.path / 'comparison'}.{{md,csv,png}}")


def print_predictions(predictions: Iterable[dict[str, Any]]) -> None:
    """Print one tab-separated line for each prediction."""
    for prediction in predictions:
        location = ":".join(str(prediction[key]) for key in ("input", "line", "index") if key in prediction)
        if "output" in prediction:
            cells = [location, prediction["output"]]
        else:
            cells = [location, prediction["label"], f"{prediction['probability']:.4f}"]
        print(*map(_escape_control_characters, cells), sep="\t")


def print_models(models: list[dict[str, Any]]) -> None:
    rows = [("model", "parameters", "input", "paper", "layers")]
    for model in models:
        count = "?" if model["parameters"] is None else f"{model['parameters']:,}"
        rows.append(
            (model["name"], count, _format_shape(model["in_shape"]), model["paper"], model["summary"])
        )
    _print_table(rows, right_aligned_columns={1})


def print_cost(cost: dict[str, Any]) -> None:
    headings = {key: key for key in ("parameters", "bytes", "multiplications", "additions", "comparisons")}
    headings |= {"unified": f"omega({cost['theta']:g})", "peak_activation_bytes": "peak activation bytes"}
    if cost["exponentials"]:
        headings["exponentials"] = "exponentials"
    if cost["scheme_multiplications"] < cost["multiplications"]:
        headings["scheme_multiplications"] = "multiplications by scheme"
    rows = [("layer", "kind", *headings.values())]
    for layer in (*cost["layers"], cost):
        rows.append((layer["name"], layer["kind"], *(f"{layer[key]:,.0f}" for key in headings)))
    _print_table(rows, right_aligned_columns=range(2, len(rows[0])))
    print(
        f"\nFor one sample of shape {_format_shape(cost['in_shape'])}. Convolutions, linear layers and "
        f"attention account for {format_count(cost['multiply_adds'])} of the multiplications."
    )
    if cost["uncounted"]:
        print("Not counted:", ", ".join(f"{name} (x{calls})" for name, calls in cost["uncounted"].items()))
    if cost["latency"] is not None:
        print(f"Latency on this CPU: {1e3 * cost['latency']:.3g} ms.")


def print_export(export: dict[str, Any]) -> None:
    channels, *size = export["in_shape"]
    if "scale" in export:  # Super-resolution models have dynamic spatial axes.
        size = ["height", "width"]
    shape = ", ".join(map(str, ["batch", channels, *size]))
    print(f"wrote {export['path']}")
    print(f"input: float32 of shape ({shape}): {'; '.join(_describe_preprocessing(export))}")
    if export.get("front_end", {}).get("in_graph"):
        print("the file contains the log-mel front end and its standardization")
    print(f"output: {export['output']}. The file's metadata has the classes and the preprocessing.")
    if "onnxruntime_ms" in export:
        print(
            f"latency at batch size 1: {export['onnxruntime_ms']:.3g} ms in ONNX Runtime, "
            f"{export['optimize_ms']:.3g} ms with fc.optimize"
        )


def _describe_preprocessing(export: dict[str, Any]) -> list[str]:
    """Return the steps that a caller of the exported model must apply to its input, in order."""
    preprocessing, (channels, *size) = export["preprocessing"], export["in_shape"]
    if "scale" in export:
        steps = [f"BT.601 luminance from 16 to 235, upscaled x{export['scale']} with bicubic interpolation"]
    elif preprocessing["sample_rate"]:
        steps = [f"mono audio from -1 to 1 at {preprocessing['sample_rate']} Hz, truncated or zero-padded"]
        if log_mel := preprocessing.get("log_mel"):
            steps.append(
                f"{log_mel['clip_length']} samples converted to a log-mel spectrogram, as the file's "
                "front_end.* tensors define"
            )
    elif len(size) == 2:
        values = "RGB values" if channels == 3 else "values"
        steps = [
            f"{values} as in training (full scale {preprocessing['full_scale']:g}), "
            f"resized with {preprocessing['interpolation']} interpolation"
        ]
        if fraction := preprocessing["crop_fraction"]:
            steps.append(f"center-cropped to {fraction:.1%} of the shorter side")
    else:
        steps = ["values as in training"]
    if preprocessing["divisor"] != 1:
        steps.append(f"divided by {preprocessing['divisor']:g}")
    if preprocessing["mean"]:
        steps.append(f"normalized with mean {preprocessing['mean']} and std {preprocessing['std']}")
    return steps


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _print_table(rows: Sequence[Sequence[str]], right_aligned_columns: Container[int]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.rjust(widths[index]) if index in right_aligned_columns else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ]
        print("  ".join(cells).rstrip())
