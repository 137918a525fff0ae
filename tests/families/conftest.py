from unittest.mock import patch

import pytest

from frugalconv.families import registry


@pytest.fixture(autouse=True)
def _restore_registries():
    with (
        patch.dict(registry.CONVERSIONS),
        patch.dict(registry.LAYER_RULES),
        patch.dict(registry.LAYER_COST_RULES),
    ):
        yield
