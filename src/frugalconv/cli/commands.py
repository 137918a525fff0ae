"""The commands. Each imports torch only when it runs, so that `--help` stays fast."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import frugalconv
from frugalconv.cli import options, printing
from frugalconv.cli.imports import import_user_modules
from frugalconv.errors import UsageError
from frugalconv.training.process import configure_process
from frugalconv.utils.memory import wrap_allocation_errors

app = typer.Typer(
    help="Train, compare and deploy cheap convolutional networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"frugalconv {frugalconv.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("train")
def train_model(
    model: Annotated[str, typer.Option(help="A name from `frugalconv models`, or timm/NAME.")],
    data: Annotated[str, typer.Option(help=options.DATA_HELP)],
    test_data: options.TestData = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    ignore_columns: options.IgnoreColumns = None,
    channel_axis: options.ChannelAxis = None,
    window: options.Window = None,
    hop: options.Hop = None,
    recipe: options.Recipe = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    seed: Annotated[
        int, typer.Option(help="Random seed for initialization, shuffling and augmentation.")
    ] = 0,
    scale: options.Scale = None,
    settings: options.Settings = None,
    out: Annotated[
        Path | None, typer.Option(help="The run directory. Default: a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run from its last checkpoint.")
    ] = False,
    init: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Initialize the model, or its backbone, from a run's weights."),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Initialize a timm model from its pretrained weights.")
    ] = False,
    convert: options.Convert = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    num_workers: Annotated[
        int | None, typer.Option(help="Number of DataLoader worker processes. Default: 0.")
    ] = None,
    precision: options.Precision = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model, evaluate its best checkpoint on the test split, and store the run."""
    train_arguments = options.parse_settings(
        settings,
        test_data=test_data,
        recipe=recipe,
        epochs=epochs,
        max_steps=max_steps,
        scale=scale,
        init=init,
        pretrained=pretrained,
        convert=convert,
        num_workers=num_workers,
        precision=precision,
        window=window,
        hop=hop,
        **options.parse_role_options(label_column, group_column, ignore_columns, channel_axis),
    )
    configure_process(threads)
    import_user_modules(imports)
    run = frugalconv.train(model, data, seed=seed, out=out, resume=resume, device=device, **train_arguments)
    if as_json:
        printing.print_json({"path": str(run.path)} | run.metrics)
    else:
        printing.print_metrics(run.metrics)
        print(f"run: {run.path}")


@app.command("eval")
def evaluate_run(
    run: options.RunPath,
    data: Annotated[str | None, typer.Option(help=f"{options.DATA_HELP} Default: the run's dataset.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="fp32, or int16 to quantize the tropical layers. Default: fp32.")
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Evaluate a stored run on a test split."""
    configure_process(threads)
    import_user_modules(imports)
    metrics = frugalconv.evaluate(run, data, precision=precision, device=device)
    if as_json:
        printing.print_json(metrics)
    else:
        printing.print_metrics(metrics)


@app.command("predict")
def predict_files(
    run: options.RunPath,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="FILE_OR_DIRECTORY...", help="Images, audio, CSV files or NumPy arrays."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="Directory for masks and upscaled images. Default: a new one under predictions/."),
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Predict labels with probabilities, segmentation masks, or upscaled images."""
    configure_process(threads)
    import_user_modules(imports)
    from frugalconv.inference.prediction import iterate_predictions

    predictions = iterate_predictions(run, inputs, out=out, model=None, device=device)
    if as_json:
        printing.print_json_list(predictions)
    else:
        printing.print_predictions(predictions)


@app.command("compare")
def compare_models(
    models: Annotated[
        list[str],
        typer.Option(metavar="A,B,C", help="Model names, each with optional settings: rcn26:width=0.5."),
    ],
    data: Annotated[
        list[str], typer.Option(metavar="A,B", help=f"One or more datasets. {options.DATA_HELP}")
    ],
    seeds: Annotated[int, typer.Option(help="Number of random seeds, counted from 0.")] = 1,
    folds: Annotated[
        int | None, typer.Option(help="Number of cross-validation folds of the training split.")
    ] = None,
    jobs: Annotated[int, typer.Option(help="Number of parallel runs. They divide the CPU threads.")] = 1,
    test_data: options.TestData = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    ignore_columns: options.IgnoreColumns = None,
    channel_axis: options.ChannelAxis = None,
    window: options.Window = None,
    hop: options.Hop = None,
    recipe: options.Recipe = None,
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    scale: options.Scale = None,
    settings: options.Settings = None,
    out: Annotated[
        Path,
        typer.Option(help="Directory for the runs and the report. Runs of built-in models there are reused."),
    ] = Path("runs/compare"),
    device: options.Device = "auto",
    threads: options.Threads = None,
    precision: options.Precision = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Train several models on several datasets and seeds, and report their metrics and costs."""
    train_arguments = options.parse_settings(
        settings,
        test_data=test_data,
        recipe=recipe,
        epochs=epochs,
        max_steps=max_steps,
        scale=scale,
        precision=precision,
        folds=folds,
        window=window,
        hop=hop,
        **options.parse_role_options(label_column, group_column, ignore_columns, channel_axis),
    )
    model_names, dataset_names = options.split_model_names(models), options.split_dataset_names(data)
    configure_process(threads)
    import_user_modules(imports)
    comparison = frugalconv.compare(
        model_names, dataset_names, seeds=seeds, jobs=jobs, out=out, device=device, **train_arguments
    )
    if as_json:
        printing.print_json(comparison.rows)
    else:
        printing.print_comparison(comparison)
    if comparison.diverged:
        raise UsageError(f"the report excludes these diverged runs: {'; '.join(comparison.diverged)}")


@app.command("models")
def list_models(
    pattern: Annotated[str, typer.Argument(help="A substring, or a glob pattern such as 'lenet_f*'.")] = "*",
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """List the models, with their parameter counts for 10 classes."""
    import_user_modules(imports)
    from frugalconv.models import describe_models

    descriptions = describe_models(pattern)
    if as_json:
        printing.print_json(descriptions)
    else:
        printing.print_models(descriptions)


@app.command("profile")
def profile_model(
    model: Annotated[str, typer.Argument(metavar="NAME_OR_RUN", help="A model name or a run directory.")],
    in_shape: Annotated[
        str | None,
        typer.Option(metavar="3x32x32", help="Input shape without the batch axis. Default: the model's."),
    ] = None,
    classes: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="Number of classes. Default: 10.")
    ] = None,
    settings: options.Settings = None,
    convert: options.Convert = None,
    theta: Annotated[float, typer.Option(min=0, help="Cost of one multiplication, in additions.")] = 10,
    latency: Annotated[bool, typer.Option("--latency", help="Measure CPU latency at batch size 1.")] = False,
    threads: options.Threads = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Count a model's parameters, operations and memory, by layer."""
    requested_shape, model_options = options.parse_in_shape(in_shape), options.parse_settings(settings)
    configure_process(threads)
    import_user_modules(imports)
    from frugalconv.inference.profiler import profile_name_or_run

    cost, profiled_shape = profile_name_or_run(
        model, requested_shape, classes, latency, convert, model_options
    )
    result = {"in_shape": profiled_shape} | cost.as_dict(theta)
    if as_json:
        printing.print_json(result)
    else:
        printing.print_cost(result)


@app.command("export")
def export_model(
    run: options.RunPath,
    out: Annotated[Path, typer.Option(help="Output file: .onnx, or .safetensors for int16.")],
    precision: Annotated[
        str | None, typer.Option(help="int16 writes quantized weights, scales and a test vector.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="Calibration dataset for int16. Default: the run's training data.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output file.")] = False,
    threads: options.Threads = None,
    imports: options.Imports = None,
    as_json: options.AsJson = False,
) -> None:
    """Export a run's model to ONNX, or quantized to int16, for deployment."""
    configure_process(threads)
    import_user_modules(imports)
    from frugalconv.inference.export import export_run

    result = export_run(run, out, precision, data, overwrite)
    if as_json:
        printing.print_json(result)
    else:
        printing.print_export(result)


@app.command("datasets")
def list_datasets() -> None:
    """List the built-in datasets."""
    from frugalconv.data import DATASET_REGISTRY

    print(*DATASET_REGISTRY, sep="\n")


def main() -> None:
    try:
        with wrap_allocation_errors("use a smaller input or model"):
            app(prog_name="frugalconv")
    except (UsageError, OSError) as error:
        sys.exit(f"frugalconv: {error}")
