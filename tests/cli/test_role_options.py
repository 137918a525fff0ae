import pytest
from typer.testing import CliRunner

import frugalconv
from frugalconv.cli import commands, printing


@pytest.mark.parametrize("command", [["train", "--model"], ["compare", "--folds=3", "--models"]])
def test_role_options_reach_the_library(command, monkeypatch):
    received = {}
    monkeypatch.setattr(commands, "configure_process", lambda threads: None)
    monkeypatch.setattr(frugalconv, command[0], lambda *_, **keywords: received.update(keywords))
    roles = [
        "--label-column=-1",
        "--group-column=Patient ID",
        "--ignore-columns=Age,2",
        "--ignore-columns='7'",
    ]
    CliRunner().invoke(
        commands.app,
        [*command, "lenet", "--data=a.csv", *roles, "--channel-axis=None", "--window=8", "--hop=4"],
    )
    expected = {"label_column": -1, "group_column": "Patient ID", "ignore_columns": ["Age", 2, "7"]}
    expected |= {"channel_axis": "none", "window": 8, "hop": 4}
    assert {key: received[key] for key in expected} == expected
    assert received.get("folds") == {"train": None, "compare": 3}[command[0]]


def test_accuracy_is_printed_beside_the_baseline(capsys):
    metrics = {"accuracy": 0.9, "majority_accuracy": 0.95, "missing_classes": ["rare"], "samples": 20}
    printing.print_metrics({"test": metrics})
    scores, missing = capsys.readouterr().out.splitlines()
    assert scores.endswith("accuracy 90.00%  majority baseline 95.00%")
    assert missing.endswith("rare")
