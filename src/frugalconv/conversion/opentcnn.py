"""Reads checkpoints of OpenTCNN, the reference implementation of the tropical paper."""

from collections.abc import Mapping

from torch import Tensor, nn

from frugalconv.errors import UsageError
from frugalconv.nn import CompoundConv3d


def from_opentcnn(state_dict: Mapping[str, Tensor], model: nn.Module | None = None) -> dict[str, Tensor]:
    """Translate an OpenTCNN state dict for the same model built from `fc.nn` layers.

    In OpenTCNN, `alpha` and `weight1` belong to the maximum, `beta` and `weight2` to the minimum, and a layer
    with one gain computes `alpha * max + (1 - alpha) * min`.

    Args:
        state_dict: Weights of shape (out, in, *kernel) and gains of shape (out, in). The entries of other
            layers are copied unchanged.
        model: The target model. It is needed only for `ConstantCompoundMinMaxPlusSumConv3d`, which stores an
            unused `alpha`: that entry is dropped where `model` has a 3-D layer with `mix=(1, 1)`.

    Returns:
        A new state dict, for `model.load_state_dict`.
    """
    state = dict(state_dict)
    if model is not None:
        for path, module in model.named_modules(remove_duplicate=False):
            prefix = f"{path}." if path else ""
            if isinstance(module, CompoundConv3d) and module.mix == (1, 1) and f"{prefix}beta" not in state:
                state.pop(f"{prefix}alpha", None)
    for key, weight in state_dict.items():
        name = key.rpartition(".")[2]
        if name not in ("weight", "weight1") or not 3 <= weight.dim() <= 5:
            continue
        prefix = key.removesuffix(name)
        if name == "weight1" and f"{prefix}weight2" in state:
            state[f"{prefix}max_weight"] = state.pop(key)
            state[f"{prefix}min_weight"] = state.pop(f"{prefix}weight2")
        alpha = state.get(f"{prefix}alpha")
        if alpha is None or alpha.dim() != 2:
            continue
        if alpha.shape != weight.shape[:2]:
            raise UsageError(
                f"{prefix}alpha has shape {tuple(alpha.shape)}, expected {tuple(weight.shape[:2])}: the "
                "layer was built with groups, which OpenTCNN ignores, so no grouped layer is equivalent to it"
            )
        del state[f"{prefix}alpha"]
        if f"{prefix}beta" in state:
            state[f"{prefix}min_gain"], state[f"{prefix}max_gain"] = state.pop(f"{prefix}beta"), alpha
        else:
            state[f"{prefix}min_gain"] = 1 - alpha
    return state
