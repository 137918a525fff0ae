"""Display names and number formats of metrics. The command line imports this module without torch."""

from typing import NamedTuple


class MetricFormat(NamedTuple):
    label: str
    unit: str = "%"
    factor: int = 100
    digits: int = 2

    @property
    def heading(self) -> str:
        return f"{self.label}, {self.unit.strip()}" if self.unit else self.label

    def format_number(self, value: float) -> str:
        return f"{value * self.factor:.{self.digits}f}"

    def format_with_unit(self, value: float) -> str:
        return self.format_number(value) + self.unit


METRIC_FORMATS = {
    "accuracy": MetricFormat("accuracy"),
    "majority_accuracy": MetricFormat("majority baseline"),
    "auc": MetricFormat("AUC"),
    "f1": MetricFormat("F1"),
    "precision": MetricFormat("precision"),
    "recall": MetricFormat("recall"),
    "miou": MetricFormat("mIoU"),
    "pixel_accuracy": MetricFormat("pixel accuracy"),
    "majority_pixel_accuracy": MetricFormat("majority baseline"),
    "psnr": MetricFormat("PSNR", " dB", 1),
    "ssim": MetricFormat("SSIM", "", 1, 4),
    "bicubic_psnr": MetricFormat("bicubic PSNR", " dB", 1),
    "bicubic_ssim": MetricFormat("bicubic SSIM", "", 1, 4),
}


def format_count(count: float) -> str:
    """Round to three significant digits and add an SI prefix, as in "4.61 M"."""
    rounded = float(f"{count:.3g}")
    for prefix, scale in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if rounded >= scale:
            return f"{rounded / scale:g} {prefix}"
    return f"{rounded:g}"
