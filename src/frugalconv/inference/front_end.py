"""`fc.load_front_end`: the steps between a waveform and the model of a run on audio, as a module."""

from pathlib import Path

import torch
from torch import Tensor, nn

from frugalconv.data.transforms.log_mel import LogMelSpectrogram
from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import RunDirectory


class AudioFrontEnd(nn.Module):
    """Maps waveforms (N, 1, clip_length) to the model's input: the log-mel spectrogram, standardized.

    Attributes:
        sample_rate: The rate of the waveforms, in Hz.
        clip_length: The number of samples in each waveform.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        stored, self.out_shape = config.preprocessing, config.model.in_shape
        assert stored.sample_rate
        self.sample_rate = stored.sample_rate
        self.clip_length = stored.log_mel.clip_length if stored.log_mel else self.out_shape[1]
        self.log_mel = LogMelSpectrogram(stored.log_mel, self.sample_rate) if stored.log_mel else None
        for name, values in {"mean": stored.mean or [0], "std": stored.std or [1]}.items():
            self.register_buffer(name, stored.divisor * torch.tensor(values, dtype=torch.float32)[:, None])

    def forward(self, waveforms: Tensor) -> Tensor:
        if waveforms.shape[1:] != (1, self.clip_length) or not waveforms.is_floating_point():
            raise UsageError(
                f"waveforms must be floats of shape (N, 1, {self.clip_length}), got {waveforms.dtype} of "
                f"shape {tuple(waveforms.shape)}: truncate or zero-pad them"
            )
        features = waveforms.to(self.mean.dtype)
        if self.log_mel is not None:
            features = self.log_mel(features)
        return ((features - self.mean) / self.std).reshape(-1, *self.out_shape)


def load_front_end(run: str | Path) -> AudioFrontEnd:
    """Load the module that maps waveforms to the input of the model that `fc.load(run)` returns.

    Args:
        run: The directory or `Run` of a classifier that was trained on audio files.

    Returns:
        A module without parameters. It takes mono waveforms from -1 to 1, of shape (N, 1, `clip_length`),
        at `sample_rate`; both are attributes of the module.
    """
    config = RunDirectory(run).read_config()
    if config.preprocessing.sample_rate is None:
        raise UsageError(f"{Path(run)} was not trained on audio files, so it has no front end")
    return AudioFrontEnd(config).eval()
