"""The skeleton of every residual network: a stem, stages of blocks, and a head."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import ConvFactory, build_conv_norm, build_sequential
from frugalconv.models.padding import PHMHead

# The number of blocks in each stage, by the depth in the model's name.
BASIC_BLOCK_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {
    26: (1, 2, 4, 1),
    35: (2, 3, 4, 2),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
# Inner widths of the stages.
STANDARD_WIDTHS = (64, 128, 256, 512)
WIDTHS_120 = (120, 240, 480, 960)

# (in_channels, mid_channels, out_channels, stride) -> block
type BlockFactory = Callable[[int, int, int, int], nn.Module]


class Residual(nn.Module):
    """Adds `branch` to a shortcut: the identity, or a 1×1 `conv` and batch norm if the shape changes."""

    def __init__(
        self,
        branch: nn.Module,
        conv: ConvFactory,
        in_channels: int,
        out_channels: int,
        stride: int,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = (
            nn.Identity()
            if (in_channels, stride) == (out_channels, 1)
            else build_conv_norm(conv, in_channels, out_channels, 1, stride)
        )
        self.act = nn.ReLU(inplace=True) if relu else nn.Identity()

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.branch(input) + self.shortcut(input))


def build_basic_block(
    first_conv: ConvFactory,
    second_conv: ConvFactory,
    shortcut_conv: ConvFactory,
    in_channels: int,
    mid_channels: int,
    out_channels: int,
    stride: int,
    relu: bool = True,
) -> Residual:
    branch = build_sequential(
        first=build_conv_norm(first_conv, in_channels, mid_channels, 3, stride, relu),
        second=build_conv_norm(second_conv, mid_channels, out_channels, 3),
    )
    return Residual(branch, shortcut_conv, in_channels, out_channels, stride, relu)


def build_conv3x3_norm(conv: ConvFactory, channels: int, stride: int) -> nn.Module:
    return build_conv_norm(conv, channels, channels, 3, stride)


def build_bottleneck(
    conv: ConvFactory,
    build_middle: Callable[[int, int], nn.Module],
    in_channels: int,
    mid_channels: int,
    out_channels: int,
    stride: int,
) -> Residual:
    """`build_middle(channels, stride)` returns the spatial layer between the two 1×1 convolutions."""
    branch = build_sequential(
        reduce=build_conv_norm(conv, in_channels, mid_channels, 1, relu=True),
        middle=build_middle(mid_channels, stride),
        act=nn.ReLU(inplace=True),
        expand=build_conv_norm(conv, mid_channels, out_channels, 1),
    )
    return Residual(branch, conv, in_channels, out_channels, stride)


def build_stages(
    build_block: BlockFactory, channels: int, depths: Sequence[int], widths: Sequence[int], expansion: int = 1
) -> list[nn.Sequential]:
    """Build the blocks in forward order. Every stage after the first starts with stride 2."""
    stages: list[nn.Sequential] = []
    for depth, mid_channels in zip(depths, widths, strict=True):
        first_block = build_block(channels, mid_channels, mid_channels * expansion, 2 if stages else 1)
        channels = mid_channels * expansion
        stages.append(
            nn.Sequential(
                first_block, *(build_block(channels, mid_channels, channels, 1) for _ in range(depth - 1))
            )
        )
    return stages


def build_resnet(
    stem: nn.Sequential,
    build_block: BlockFactory,
    depths: Sequence[int],
    widths: Sequence[int],
    expansion: int,
    num_classes: int,
    head_n: int | None = None,
    dropout: float = 0.0,
) -> Classifier:
    """The head is `nn.Linear`, or a PHM layer with `n=head_n` if that is given."""
    stem_channels = len(stem.get_parameter("norm.weight"))
    stages = build_stages(build_block, stem_channels, depths, widths, expansion)
    features = widths[-1] * expansion
    head = nn.Linear(features, num_classes) if head_n is None else PHMHead(features, num_classes, head_n)
    return Classifier(stem, stages, head, dropout=dropout)
