"""The module that every deep classifier is an instance of."""

from collections.abc import Iterable

from torch import Tensor, nn


class Classifier(nn.Module):
    """A stem, stages, an optional neck, global average pooling, dropout, and a head."""

    spatial_axes: tuple[int, ...] = (2, 3)

    def __init__(
        self,
        stem: nn.Sequential,
        stages: Iterable[nn.Module],
        head: nn.Module,
        neck: nn.Module | None = None,
        dropout: float = 0.0,
        dims: int = 2,
    ) -> None:
        super().__init__()
        self.stem, self.stages, self.neck = stem, nn.Sequential(*stages), neck or nn.Identity()
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = head
        self.spatial_axes = tuple(range(2, 2 + dims))

    def forward(self, input: Tensor) -> Tensor:
        return self.head(self.dropout(self.neck(self.stages(self.stem(input))).mean(self.spatial_axes)))

    def stage_features(self, input: Tensor) -> list[Tensor]:
        """Compute the feature maps for use as a backbone.

        Args:
            input: A batch of shape `(N, C, *size)`.

        Returns:
            The stem's output before any pooling, then each stage's output, as `(N, C_i, *size_i)`.
        """
        for name, layer in self.stem.named_children():
            input = layer(input)
            if name != "pool":
                features = [input]
        for stage in self.stages:
            input = stage(input)
            features.append(input)
        return features


def group_by_resolution(blocks: Iterable[nn.Module], strides: Iterable[int]) -> list[nn.Sequential]:
    """Group `blocks` into stages. A block with a stride above 1 starts a new stage."""
    stages: list[nn.Sequential] = []
    for block, stride in zip(blocks, strides, strict=True):
        if stride > 1 or not stages:
            stages.append(nn.Sequential())
        stages[-1].append(block)
    return stages
