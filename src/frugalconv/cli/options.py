"""Options that several commands share, and parsers for option values."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from frugalconv.errors import UsageError
from frugalconv.training.setting_parser import parse_setting

DATA_HELP = "A name from `frugalconv datasets`, a directory, an .npz file or a CSV file."
# Parameters of `fc.train` and `fc.compare` that `--set` must not override.
_RESERVED_KEYS = {
    *("model", "models", "data", "test_data", "task", "recipe", "max_steps", "seed", "seeds", "jobs"),
    *("out", "resume", "init", "device", "progress", "pretrained", "convert", "loss_fn", "callbacks"),
}

RunPath = Annotated[Path, typer.Argument(help="A run directory.")]
TestData = Annotated[str | None, typer.Option(help="A separate dataset to use as the test split.")]
Recipe = Annotated[str | None, typer.Option(help="A recipe name or a TOML file. Default: the model's.")]
Epochs = Annotated[int | None, typer.Option(help="Number of epochs. Default: the recipe's.")]
MaxSteps = Annotated[int | None, typer.Option(help="Stop after this many optimizer steps.")]
Scale = Annotated[int | None, typer.Option(help="Super-resolution scale factor. Default: 2.")]
Precision = Annotated[
    str | None, typer.Option(help="fp32, or bf16 or fp16 for mixed precision. Default: fp32.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A recipe setting such as learning_rate=0.01, or a model or conversion option. Repeatable.",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="Import a module name or .py file that calls fc.register_model. Repeatable.",
    ),
]
Convert = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="Convert the layers to this kind: compound, adder, phm, ..."),
]
Device = Annotated[str, typer.Option(help="auto (a GPU if available), cpu, cuda, cuda:N or mps.")]
Threads = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Number of CPU threads. Default: chosen by torch.")
]
LabelColumn = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The name or number of a table's label column.")
]
GroupColumn = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="A column, such as a patient, whose values each stay in one split."),
]
IgnoreColumns = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Columns that are not features. Repeatable.")
]
ChannelAxis = Annotated[
    str | None, typer.Option(metavar="AXIS", help="The array axis that holds channels, or none.")
]
Window = Annotated[
    int | None,
    typer.Option(help="Cut a recording, with a row for each time step, into samples of this many rows."),
]
Hop = Annotated[int | None, typer.Option(help="The number of rows between the starts of windows.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_settings(settings: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Return keyword arguments from the `--set` values and from the `flags` that are not None."""
    parsed = dict(map(parse_setting, settings or []))
    if reserved := parsed.keys() & _RESERVED_KEYS:
        raise UsageError(
            f"{min(reserved)} cannot be passed with --set: `frugalconv train --help` lists the options"
        )
    return parsed | {key: value for key, value in flags.items() if value is not None}


def parse_role_options(
    label_column: str | None,
    group_column: str | None,
    ignore_columns: list[str] | None,
    channel_axis: str | None,
) -> dict[str, Any]:
    """Return keyword arguments from the options that were given, which are parsed as `--set` parses them."""
    texts = {
        "label_column": label_column,
        "group_column": group_column,
        "ignore_columns": ",".join(ignore_columns) if ignore_columns else None,
        "channel_axis": channel_axis,
    }
    return dict(parse_setting(f"{key}={text}") for key, text in texts.items() if text is not None)


def parse_in_shape(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\W*[0-9]{1,8}([\WxX]+[0-9]{1,8})+\W*", text):
        raise UsageError(f"--in-shape must be channels and spatial size, such as 3x32x32; got {text!r}")
    return [int(size) for size in re.findall("[0-9]+", text)]


def split_model_names(values: list[str]) -> list[str]:
    """Split at commas, except inside brackets as in `resnet18:convert=phm:exclude=[stem,head]`."""
    return [name.strip() for value in values for name in re.split(r",(?![^\[]*\])", value) if name.strip()]


def split_dataset_names(values: list[str]) -> list[str]:
    """Split at commas, except in a value that is an existing path."""
    names = []
    for value in values:
        names += [value] if Path(value).exists() else value.split(",")
    return [name.strip() for name in names if name.strip()]
