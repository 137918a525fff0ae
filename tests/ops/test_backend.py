"""The selection between the Triton kernels and the fallback, on a simulated GPU machine."""

import functools

import pytest

from frugalconv.ops import backend


@pytest.fixture(autouse=True)
def simulate_supported_gpu(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(
        backend, "_is_triton_available", functools.cache(backend._is_triton_available.__wrapped__)
    )
    monkeypatch.setattr("importlib.util.find_spec", lambda name: object())
    monkeypatch.setattr("shutil.which", {"clang": "/usr/bin/clang"}.get)
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 0))


def test_select_backend_maps_device_types():
    assert list(map(backend.select_backend, ["cpu", "mps", "cuda"])) == ["cpu", "chunked", "cuda"]


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("torch.version.hip", "7.0", "ROCm"),
        ("importlib.util.find_spec", lambda name: None, "not installed"),
        ("shutil.which", lambda name: None, "C compiler"),
        ("os.environ", {"CC": "missing-compiler"}, "C compiler"),
        ("sysconfig.get_config_var", lambda name: "missing-directory", "Python.h"),
        ("torch.cuda.get_device_capability", lambda: (7, 5), "the GPU has 7.5"),
    ],
)
def test_fallback_logs_its_reason_once(target, value, reason, monkeypatch):
    messages = []
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        patch.setattr("logging.Logger.warning", lambda _, text, *values: messages.append(text % values))
        assert [backend.select_backend("cuda") for _ in range(2)] == ["chunked"] * 2
    assert [reason in message for message in messages] == [True]
