"""Rules for axial attention."""

from frugalconv.families.registry import register_layer_rules
from frugalconv.families.rules import LayerRules
from frugalconv.nn import AxialAttention

# Its kernels read the tensors of its projection and norms directly.
register_layer_rules([AxialAttention], LayerRules(is_composite=True))
