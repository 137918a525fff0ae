"""What is measured, and the targets."""

import math
import re
from typing import Any, NamedTuple


def filter_cases(cases: list[Any], pattern: str) -> list[Any]:
    return [case for case in cases if re.search(pattern, case[0])]


class Case(NamedTuple):
    name: str
    batch: int
    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    target_multiplier: int = 2  # Scales the target ratios.


class Layer(NamedTuple):
    """A layer's class name without its dimensions, and its targets as multiples of nn.Conv's time."""

    name: str
    forward: float
    step: float


CASES = [
    Case("64 channels", 32, 64, 64, (32, 32), target_multiplier=1),
    Case("128 channels", 32, 128, 128, (16, 16), target_multiplier=1),
    Case("256 channels", 32, 256, 256, (8, 8), target_multiplier=1),
    Case("512 channels", 32, 512, 512, (4, 4), target_multiplier=1),
    Case("batch 1", 1, 64, 64, (32, 32)),
    Case("batch 1, 512 channels", 1, 512, 512, (7, 7)),
    Case("batch 17", 17, 128, 128, (14, 14)),
    Case("1 input channel", 32, 1, 64, (32, 32)),
    Case("3 input channels", 32, 3, 64, (32, 32)),
    Case("stride 2", 32, 64, 128, (32, 32), stride=2),
    Case("dilation 2", 32, 64, 64, (32, 32), dilation=2),
    Case("depthwise", 32, 128, 128, (32, 32), groups=128),
    Case("1x1", 32, 256, 256, (16, 16), kernel=1),
    Case("7x7", 8, 3, 64, (224, 224), kernel=7, stride=2),
    Case("1-D, 80 taps", 32, 1, 6, (32_000,), kernel=80),
    Case("3-D, 5x5x5", 8, 6, 16, (14, 14, 14), kernel=5),
]

ODD_CASES = [
    Case("tiny", 3, 12, 24, (7, 9)),
    Case("one pixel", 48, 384, 384, (1, 1)),
    Case("2x3 pixels", 48, 192, 240, (2, 3)),
    Case("odd sizes", 13, 84, 108, (27, 19)),
    Case("batch 320", 320, 48, 72, (26, 26)),
    Case("one large image", 1, 24, 36, (700, 900)),
    Case("1,440 channels", 6, 1440, 1200, (5, 6)),
    Case("2x2, stride 2", 20, 96, 192, (30, 38), kernel=2, stride=2),
    Case("5x5, stride 3", 20, 36, 60, (50, 41), kernel=5, stride=3),
    Case("dilation 12", 4, 240, 120, (33, 33), dilation=12),
    Case("6 groups", 20, 144, 144, (21, 21), groups=6),
    Case("depthwise 7x7", 20, 96, 96, (29, 29), kernel=7, groups=96),
    Case("1-D, long", 2, 12, 24, (400_000,), kernel=9),
    Case("1-D, short", 300, 72, 72, (11,), kernel=5),
    Case("3-D", 2, 24, 24, (30, 44, 38)),
]

LAYERS = [
    *(Layer(f"{e}Plus{r}", 1.6, 2.5) for e in ("Min", "Max") for r in ("Sum", "Min", "Max")),
    Layer("Compound", 2.2, 3.3),
    Layer("Parallel", 2.6, 4.2),
    Layer("Adder", 2, 3.5),
]

MEMORY_TARGET = 4  # Peak extra memory over input, output and weights together.
LENET_TARGET = 1.2  # A lenet_compound step over a lenet_relu step.
COMMAND_TARGET = 1.15  # A step of `train` over a bare loop's.
FIRST_STEP_TARGET = 5  # Seconds.

QUATERNION_TARGETS = 1.5, 1.3  # Times as fast as nn.Conv2d: forward, and forward + backward.
QUATERNION_TARGET_CASES = [Case(f"{count} channels", 32, count, count, (8, 8)) for count in (480, 960)]
HYPERCOMPLEX_CASES = [
    *QUATERNION_TARGET_CASES,
    Case("192 channels", 32, 192, 192, (28, 28)),
    Case("48 channels", 32, 48, 48, (32, 32)),
    Case("1x1", 32, 1536, 384, (14, 14), kernel=1),
    Case("stride 2", 16, 384, 768, (28, 28), stride=2),
    Case("batch 1", 1, 768, 768, (7, 7)),
    Case("large image", 1, 192, 192, (224, 224)),
    Case("1-D", 32, 384, 384, (256,), kernel=5),
    Case("3-D", 4, 192, 192, (8, 12, 12)),
]
REBUILDING_LAYER_TARGET = 1.15  # Any layer of the models, over the same with its weight rebuilt by torch.cat.
REBUILDING_MODEL_TARGET = 1.3  # Times as fast as that, in inference at batch 1.


class ModelPair(NamedTuple):
    """A model and its baseline, with upper bounds on the time ratio for inference and a training step."""

    model: str
    baseline: str
    stem: str
    forward: float = math.inf
    step: float = math.inf
    batch: int = 32
    size: int = 32


MODEL_PAIRS = [
    ModelPair("rcn26", "resnet26_w120", "small", 1 / 2.5, 1 / 2.5),
    ModelPair("resnet18_compound_ii", "resnet18", "small", step=3),
    ModelPair("mobilenetv2_compound", "mobilenetv2", "imagenet", step=1.3),
    ModelPair("mobilenetv2_compound", "mobilenetv2", "small", step=1.3),
    ModelPair("mobilenetv2_compound", "mobilenetv2", "imagenet", batch=8, size=224),
    ModelPair("rcn26", "resnet26_w120", "small", batch=1),
    ModelPair("resnet18_parallel", "resnet18", "imagenet", batch=8, size=224),
    ModelPair("resnet18_adder", "resnet18", "small"),
    ModelPair("rc_mobilenet", "mobilenet", "imagenet"),
    ModelPair("axial26", "resnet26", "imagenet", batch=4, size=224),
]


class Family(NamedTuple):
    model: str
    baseline: str
    shapes: list[tuple[int, ...]]
    options: dict[str, Any] = {}  # noqa: RUF012


_SMALL_AND_LARGE = [(5, 3, 45, 37), (3, 3, 300, 260)]
FAMILIES = [
    Family(
        "lenet_compound", "lenet_relu", [(5, 1, 20, 23), (640, 3, 40, 36), (20, 2, 9000), (6, 1, 30, 34, 26)]
    ),
    Family("lenet_f2", "lenet_relu", [(640, 3, 40, 36)]),
    Family("resnet34_compound_ii", "resnet34", [(48, 3, 28, 28), *_SMALL_AND_LARGE]),
    Family("resnet34_adder", "resnet34", [(48, 3, 28, 28), *_SMALL_AND_LARGE]),
    Family("mobilenetv2_compound", "mobilenetv2", _SMALL_AND_LARGE),
    *(
        Family(name, "resnet35_w120", [(3, 3, 21, 27), (10, 3, 44, 52)], {"width": 0.5})
        for name in ("qphm35", "vphm35", "shnn35", "rcn35")
    ),
    Family("repaa35", "resnet35", _SMALL_AND_LARGE),
    *(
        Family(f"rc_{name}", name, [(5, 3, 45, 37), (3, 3, 130, 110)])
        for name in ("squeezenext", "efficientnetv2_b0", "cmt")
    ),
    Family("rcrn", "drrn", [(3, 1, 25, 19), (1, 1, 110, 130)]),
]
# Batch, channels and side: the four stages of an Axial-ResNet, then shapes that nothing was tuned on.
ATTENTION_CASES = [
    (8, 64, 56),
    (8, 128, 28),
    (8, 256, 14),
    (8, 512, 7),
    (1, 64, 56),
    (64, 32, 16),
    (1, 96, 150),
]
ATTENTION_TARGETS = 1.5, 1  # Times as fast as the einsum form: inference, and a step.

GPU_CASES = [
    *(case._replace(batch=128) for case in CASES if case.target_multiplier == 1),
    Case("depthwise", 128, 128, 128, (32, 32), groups=128),
    Case("7x7", 128, 3, 64, (224, 224), kernel=7, stride=2),
]
GPU_AUTOCAST_CASES = [
    *(case for case in GPU_CASES if case.target_multiplier == 1),
    Case("odd sizes", 50, 96, 160, (35, 27)),
    Case("5x5, stride 2", 64, 48, 128, (56, 56), kernel=5, stride=2),
]
GPU_RATE_TARGET = 0.7  # The exact forward pass's fraction of the GPU's rate of minima and maxima.
GPU_PAIR_RATE_TARGET = 12  # 10^12 add-and-compare pairs a second.
GPU_TENSOR_CORE_TARGET = 5  # The exact kernels' step over the tensor-core kernels'.
GPU_CUDNN_TARGET = 1  # The tensor-core kernels' step over cuDNN's in float32.
GPU_FORMULA_TARGET = 10  # The compiled formula's step over ours.
INPUT_PERCENT_TARGET, INPUT_SPEED_TARGET = 10, 5  # Per cent of a step; times as fast as a DataLoader.
OPTIMIZED_MODELS = {
    "lenet_compound": (1, 28, 28),
    **dict.fromkeys(
        ("resnet18", "resnet18_compound", "mobilenetv2_compound", "qphm50", "shnn50"), (3, 32, 32)
    ),
    **dict.fromkeys(("vphm26", "rcn26", "rc_mobilenet", "resnet18_adder"), (3, 32, 32)),
    "repaa26": (3, 64, 64),
    "rcrn": (1, 31, 31),
}
OPTIMIZED_BYTES_TARGET = 2.5
# At batch 1, times as fast as rebuilding the weights, and as an optimised resnet50_w120.
OPTIMIZED_TARGETS = {"qphm50": (2, 1.4), "shnn50": (2, 0)}
INT16_TARGETS = {"MinPlusSum": 0.8, "Compound": 1.1, "Parallel": math.inf, "MaxPlusMin": math.inf}
# Batch, channels and side.
INT16_CASES = [(32, 64, 32), (32, 128, 16), (32, 256, 8), (32, 512, 4), (1, 64, 56), (1, 512, 7), (5, 97, 23)]
