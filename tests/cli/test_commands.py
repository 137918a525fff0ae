import json
import logging
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import frugalconv as fc
from frugalconv.cli import main
from frugalconv.models import MODEL_REGISTRY

USER_MODULE_SOURCE = """
import math
import frugalconv as fc
from torch import nn

print("imported")

@fc.register_model("my_net", in_shape=(1, 16, 16))
class MyNet(nn.Module):
    def __init__(self, num_classes, in_shape, channels=2):
        super().__init__()
        self.conv = nn.Conv2d(in_shape[0], channels, 3, padding=1)
        self.head = nn.Linear(channels * math.prod(in_shape[1:]), num_classes)

    def forward(self, input):
        return self.head(self.conv(input).view(input.shape[0], -1))  # view() fails in channels-last.
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("frugalconv")
    for name in ("handlers", "propagate"):  # Commands replace these; monkeypatch restores them.
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def invoke_main(line):
        monkeypatch.setattr("sys.argv", ["frugalconv", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return invoke_main


@pytest.fixture
def user_module_path(tmp_path, monkeypatch):
    """Write a module that registers `my_net`, and undo its import after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "my_models.py"
    path.write_text(USER_MODULE_SOURCE)
    yield path
    sys.modules.pop("my_models", None)
    MODEL_REGISTRY.pop("my_net", None)


def test_eval_reproduces_the_metrics_of_train(run_command, make_npz, threads):
    data = make_npz().name
    status, stdout, stderr = run_command(
        f"train --model lenet_f2 --data {data} --epochs 2 --set width=.5 --threads 1 --num-workers 0 --json"
    )
    trained = json.loads(stdout)
    assert (status, trained["epochs"]) == (0, 2)
    assert "epoch 2/2" in stderr
    assert json.loads(run_command(f"eval {trained['path']} --json")[1]) == {"test": trained["test"]}
    assert f"accuracy {trained['test']['accuracy']:.2%}" in run_command(f"eval {trained['path']}")[1]


def test_train_suggests_smaller_batch_size_for_short_epochs(run_command, make_npz):
    line = f"train --model lenet_relu --data {make_npz().name} --epochs 1"
    assert "try --set batch_size=8" in run_command(line)[2]
    assert "undertrained" not in run_command(f"{line} --set batch_size=64")[2]


def test_compare_prints_runs_that_predict_accepts(run_command, make_class_directories):
    make_class_directories("images")
    status, stdout, _ = run_command("compare --models lenet_relu,lenet_f2:width=2 --data images --epochs 1")
    assert (status, stdout.count("| images")) == (0, 2)
    assert "lenet_relu on images: runs/compare/lenet_relu-images\n" in stdout
    lines = run_command("predict runs/compare/lenet_relu-images images/test/bee")[1].splitlines()
    rows = json.loads(run_command("predict runs/compare/lenet_relu-images images/test/bee --json")[1])
    assert lines == [f"{row['input']}\t{row['label']}\t{row['probability']:.4f}" for row in rows]
    assert len(rows) == 10


def test_profile_and_export_accept_a_run(run_command, make_npz):
    cost = json.loads(run_command("profile lenet_relu --in-shape 1x28x28 --set width=1 --json")[1])
    assert (cost["parameters"], cost["multiply_adds"]) == (61_706, 416_520)
    run_command(f"train --model lenet_f3 --data {make_npz().name} --epochs 1 --out run")
    assert "MinPlusSumConv2d" in run_command("profile run")[1]
    status, stdout, _ = run_command("export run --out model.onnx")
    assert (status, "divided by 255" in stdout, "ms in ONNX Runtime" in stdout) == (0, True, True)
    assert "already exists" in run_command("export run --out model.onnx")[0]
    assert (
        "file of the run"
        in run_command("export run --out run/model.safetensors --precision int16 --overwrite")[0]
    )
    run_command("export run --out int16.safetensors --precision int16")
    assert load_file("int16.safetensors")["conv1.weight"].dtype == "int16"


def test_version_flag_prints_version(run_command):
    assert run_command("--version") == (0, f"frugalconv {fc.__version__}\n", "")


def test_models_lists_matching_names_and_parameter_counts(run_command):
    assert "61,910" in run_command("models")[1]
    assert [model["name"] for model in json.loads(run_command("models *_f? --json")[1])] == [
        "lenet_f1",
        "lenet_f2",
        "lenet_f3",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --model lenett --data digits", "Did you mean 'lenet'"),
        ("train --model lenet --data nowhere", "neither a path that exists"),
        ("train --model lenet --data digits --epochs 0", "epochs must be a positive integer"),
        ("train --model lenet --data digits --max-steps 0", "max_steps must be"),
        ("train --model lenet --data digits --seed -1", "seed must be"),
        ("train --model lenet --data digits --set lr", "KEY=VALUE"),
        ("train --model lenet --data digits --set learningrate=1", "Did you mean 'learning_rate'"),
        ("train --model lenet --data digits --set seed=1", "cannot be passed with --set"),
        ("train --model lenet --data digits --set width=wide", "width must be"),
        ("train --model lenet --data digits --recipe fast", "neither a file nor one of camvid"),
        ("train --model lenet --data digits --device abacus", "device 'abacus' is not available"),
        ("train --model lenet --data digits --scale 3", "scale is for models that upscale"),
        ("train --model lenet --data digits --precision int3", "precision must be"),
        ("train --model unet --data digits", "digits is for classification, and the model for segmentation"),
        ("compare --models lenet,lenett --data digits", "Did you mean 'lenet'"),
        ("compare --models lenet,unet --data digits", "different tasks"),
        ("compare --models lenet --data digits --jobs 0", "jobs must be an integer"),
        ("predict nowhere a.png", "has no config.json"),
        ("eval nowhere", "has no config.json"),
        ("models vgg", "no model matches"),
        ("profile lenet --in-shape 32", "--in-shape must be"),
    ],
)
def test_usage_error_is_one_line_and_writes_no_files(run_command, tmp_path, line, message):
    status, stdout, _ = run_command(line)
    assert message in status
    assert "\n" not in status
    assert (stdout, list(tmp_path.iterdir())) == ("", [])


def test_registered_model_works_in_every_command(run_command, user_module_path, make_class_directories):
    def run_with_import(line):
        MODEL_REGISTRY.pop("my_net", None)  # Each command must import the module, as in a new process.
        sys.modules.pop("my_models", None)
        status, stdout, _ = run_command(f"{line} --import my_models --json")
        assert status == 0
        return json.loads(stdout)

    make_class_directories("images")
    assert run_with_import("models my_net")[0]["parameters"] == 5150
    assert run_with_import("profile my_net")["parameters"] == 5150
    trained = run_with_import("train --model my_net --data images --epochs 1 --set channels=3 --out run")
    assert run_with_import("eval run")["test"] == trained["test"]
    assert len(run_with_import("predict run images/test/bee")) == 10
    assert Path(run_with_import("export run --out model.onnx")["path"]).is_file()
    assert fc.load("run").conv.out_channels == 3
    rows = run_with_import("compare --models my_net:channels=3,lenet --data images --epochs 1")
    assert rows[0]["auc"] == trained["test"]["auc"]
    assert rows[0]["parameters"] == run_with_import("profile run")["parameters"]

    del MODEL_REGISTRY["my_net"]
    assert "--import" in run_command("eval run")[0]


def test_import_accepts_file_paths_and_repeats(run_command, user_module_path, tmp_path):
    (tmp_path / "project").mkdir()
    user_module_path.rename("project/my_models.py")
    status, stdout, stderr = run_command("models my_net --import project/my_models.py --import math")
    assert (status, "my_net" in stdout, stderr) == (0, True, "imported\n")


@pytest.mark.usefixtures("user_module_path")
@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        ("absent_module", None, "No module named 'absent_module'"),
        ("absent.py", None, "does not exist"),
        ("broken.py", "def f(:", "SyntaxError"),
        ("broken.py", "raise RuntimeError('first\\nsecond')", "RuntimeError: first second"),
        ("broken.py", "raise SystemExit(0)", "SystemExit"),
        ("json.py", "", "already named 'json'"),
        ("models.v2.py", "", "contains a dot"),
    ],
)
def test_failing_import_is_a_one_line_error(run_command, module, source, message):
    if source is not None:
        Path(module).write_text(source)
    status = run_command(f"models --import {module}")[0]
    assert status.startswith(f"frugalconv: --import {module} failed")
    assert message in status
    assert "\n" not in status


def test_help_does_not_import_torch(python):
    script = """
import sys
from frugalconv.cli import main
sys.argv = ["frugalconv", "train", "--help"]
try:
    main()
except SystemExit:
    print("torch" in sys.modules)
"""
    stdout = python(script)
    assert "--max-steps" in stdout
    assert stdout.endswith("False")
