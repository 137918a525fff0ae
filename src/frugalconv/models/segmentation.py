"""U-Net and DeepLabV3, over any classifier."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.errors import UsageError
from frugalconv.models.classifier import Classifier
from frugalconv.models.lenet import LeNet
from frugalconv.models.options import image_channels
from frugalconv.models.spec import TROPICAL, ModelSpec
from frugalconv.nn import RCNBlock
from frugalconv.nn.base import ConvGeometry

Builder = Callable[..., nn.Module]  # From a classifier's name, in_shape and options.

_UNET_WIDTHS = (256, 128, 64, 32, 16)
_OUTPUT_STRIDE = 16


def _stage_features(backbone: Any, input: Tensor) -> list[Tensor]:
    if isinstance(backbone, Classifier):
        return backbone.stage_features(input)
    return backbone.forward_intermediates(input, intermediates_only=True)


@torch.no_grad()
def _probe(backbone: nn.Module, in_shape: tuple[int, ...]) -> list[Tensor]:
    """Stage features, on an image large enough for every stage to halve."""
    shape = (in_shape[0], 128, 128) if isinstance(backbone, Classifier) else in_shape
    features = _stage_features(backbone.eval(), torch.zeros(1, *shape))
    backbone.train()
    return features


class UNet(nn.Module):
    heads = ("head",)

    def __init__(self, backbone: nn.Module, classes: int, in_shape: tuple[int, ...]) -> None:
        from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoder

        super().__init__()
        features = _probe(backbone, in_shape)
        # The last stage at each size.
        self.stages = list({each.shape[2:]: index for index, each in enumerate(features)}.values())[
            -len(_UNET_WIDTHS) :
        ]
        channels = [in_shape[0], *(features[index].shape[1] for index in self.stages)]
        self.backbone = backbone
        self.decoder = UnetDecoder(channels, _UNET_WIDTHS[-len(self.stages) :], len(self.stages))
        self.head = nn.Conv2d(_UNET_WIDTHS[-1], classes, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        features = _stage_features(self.backbone, input)
        return self.head(self.decoder([input, *(features[index] for index in self.stages)]))


class DeepLabV3(nn.Module):
    """In training it also returns the scores of an auxiliary head, on the stage before the last."""

    heads = ("head.4", "auxiliary_head.4")

    def __init__(self, backbone: nn.Module, classes: int, in_shape: tuple[int, ...]) -> None:
        from torchvision.models.segmentation import deeplabv3, fcn

        super().__init__()
        *_, middle, last = _probe(backbone, in_shape)
        if isinstance(backbone, Classifier) and 128 // last.shape[2] > _OUTPUT_STRIDE:
            _dilate(backbone.stages[-1])
        self.backbone = backbone
        self.head = deeplabv3.DeepLabHead(last.shape[1], classes)
        self.auxiliary_head = fcn.FCNHead(middle.shape[1], classes)

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        *_, middle, last = _stage_features(self.backbone, input)
        enlarged = partial(F.interpolate, size=input.shape[2:], mode="bilinear")
        scores = enlarged(self.head(last))
        return (scores, enlarged(self.auxiliary_head(middle))) if self.training else scores


def _dilate(stage: nn.Module) -> None:
    """Takes a stage's stride away, and spreads the taps of the layers after it, so that they see as far."""
    passed_stride = False

    def change(layer: Any) -> None:
        nonlocal passed_stride
        is_conv = isinstance(layer, nn.Conv2d | ConvGeometry)
        if isinstance(layer, nn.AvgPool2d):
            layer.kernel_size, layer.stride, passed_stride = 1, 1, True
        elif (is_conv or isinstance(layer, RCNBlock)) and max(layer.stride) > 1:
            layer.stride, passed_stride = (1, 1), True
        elif is_conv and passed_stride and max(layer.kernel_size) > 1:
            layer.dilation = (2, 2)
            layer.padding = (
                layer.padding if layer.padding == "same" else tuple(2 * each for each in layer.padding)
            )

    stage.apply(change)


def variants(build_classifier: Builder, options: list[str]) -> dict[str, ModelSpec]:
    """`options` are those of any classifier. They go to the backbone."""

    def build(
        kind: Builder,
        num_classes: int,
        in_shape: tuple[int, ...],
        *,
        backbone: str = "resnet18",
        **given: Any,
    ) -> nn.Module:
        image_channels(in_shape)
        model: Any = build_classifier(backbone, in_shape, **given)
        if isinstance(model, Classifier):
            model.neck = model.head = nn.Identity()
        elif isinstance(model, LeNet) or not hasattr(model, "forward_intermediates"):
            raise UsageError(f"{backbone} cannot be a backbone: take a deep classifier, such as resnet18")
        else:
            model.reset_classifier(0)
        return kind(model, num_classes, in_shape)

    entry = partial(
        ModelSpec, recipe="segmentation", paper=TROPICAL, task="segment", extra_options=tuple(options)
    )
    return {
        "unet": entry(partial(build, UNet), (3, 384, 480), summary="segmentation, over any backbone"),
        "deeplabv3": entry(
            partial(build, DeepLabV3), (3, 513, 513), summary="segmentation, over any backbone"
        ),
    }
