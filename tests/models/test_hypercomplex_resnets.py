import pytest
import torch
from torch.testing import assert_close

import frugalconv as fc

FAMILIES = ["resnet26_w120", "qcnn26", "vphm26", "shnn26"]


def test_learn_signs_adds_n_squared_parameters_per_layer():
    with torch.device("meta"):
        models = [fc.create_model("shnn50", learn_signs=learn) for learn in (True, False)]
    learned, fixed = (sum(parameter.numel() for parameter in model.parameters()) for model in models)
    assert learned - fixed == 288


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("in_shape", "stem"), [((1, 13, 7), "small"), ((5, 33, 35), "imagenet"), ((3, 1, 2), "strided")]
)
def test_model_accepts_any_size_channels_and_classes(name, in_shape, stem):
    model = fc.create_model(name, 7, in_shape, width=0.11, stem=stem)
    logits = model(torch.randn(4, *in_shape))
    assert logits.shape == (4, 7)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_stem_pads_rgb_to_a_pure_quaternion():
    images = torch.randn(2, 3, 4, 4)
    padded = fc.create_model("qcnn26", width=0.1).stem.pad(images)
    assert torch.equal(padded, torch.cat([torch.zeros(2, 1, 4, 4), images], 1))


def test_shnn_block_has_expected_layers():
    block = fc.create_model("shnn26", width=0.1).stages[1][0]
    leaves = [layer for layer in block.modules() if not list(layer.children())]
    middle = "Vectormap Batch Vectormap Batch AvgPool ReLU"
    expected_prefixes = f"Quaternion Batch ReLU {middle} Quaternion Batch Quaternion Batch ReLU"
    assert all(map(str.startswith, map(repr, leaves), expected_prefixes.split()))
    assert [(layer.kernel_size, layer.stride) for layer in leaves[3:6:2]] == [
        ((3, 1), (1, 1)),
        ((1, 3), (1, 1)),
    ]


@pytest.mark.parametrize("name", ["qphm26", "shnn26"])
def test_full_width_agrees_with_expanded_weights(name):
    model, images = fc.create_model(name), torch.randn(2, 3, 16, 16)
    with torch.no_grad():
        actual = model(images)
        with fc.reference_backend():
            assert_close(actual, model(images), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_compile_fx_and_export_match_eager():
    model, images = fc.create_model("shnn26", 7, width=0.1).eval(), torch.randn(3, 3, 9, 9)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.compiler.reset()
    for traced_model in (
        program.module(),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.fx.symbolic_trace(model),
    ):
        assert_close(traced_model(images), model(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shape": (1, 187)}, "takes images"),
        ({"stem": "big"}, "stem must be one of 'small', 'imagenet', 'strided'"),
        ({"expansion": 2.5}, "expansion must be"),
        ({"width": 120}, "width must be a multiplier"),
        ({"learn_signs": "no"}, "learn_signs must be"),
    ],
)
def test_create_model_rejects_invalid_options(options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.create_model("shnn26", **options)
