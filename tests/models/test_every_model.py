"""Tests that run on every built-in model."""

import json
import re

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.models import MODEL_REGISTRY
from tests.marks import mark_slow_unless


def name_counts_by_depth(name, *counts, depths=(26, 35, 50, 101, 152)):
    return {name.format(depth): count for depth, count in zip(depths, counts, strict=False)}


def compute_tropical_counts(depth, baseline_count, blocks):
    """A compound layer adds two gains for each pair of channels, and a parallel one a second weight too."""
    second_conv_pairs = sum(
        count * width**2 for count, width in zip(blocks, (64, 128, 256, 512), strict=True)
    )
    all_pairs = 2 * second_conv_pairs - sum(width**2 // 2 for width in (128, 256, 512))
    counts = {f"resnet{depth}": baseline_count, f"resnet{depth}_adder": baseline_count}
    for kind, extra_weights in (("compound", 0), ("parallel", 1)):
        name, extra = f"resnet{depth}_{kind}", 2 + 9 * extra_weights
        counts |= {
            f"{name}_i": baseline_count + extra * second_conv_pairs,
            f"{name}_ii": baseline_count + extra * all_pairs,
        }
        counts[name] = counts[f"{name}_ii"] + 3 * 64 * (2 + 49 * extra_weights)
    return counts


# The two convolutions have 6 and 96 channel pairs and 25 taps. In a mixed model only the first is tropical.
LENET_COUNTS = {
    f"lenet_{kind}{mixed}{suffix}": 61_706 + pairs * (gains + taps)
    for kind, taps in (("compound", 0), ("parallel", 25))
    for mixed, pairs in (("", 102), ("_mixed", 6))
    for suffix, gains in (("", 2), ("_1p", 1), ("_0p", 0))
} | dict.fromkeys(["lenet", "lenet_relu", "lenet_f1", "lenet_f2", "lenet_f3"], 61_706)
# At the default in_shape, for 1,000 classes if that is 224×224 and for 10 classes otherwise.
COUNTS = {
    **LENET_COUNTS,
    **compute_tropical_counts(18, 11_181_642, (2, 2, 2, 2)),
    **compute_tropical_counts(34, 21_289_802, (3, 4, 6, 3)),
    "mobilenetv2": 2_236_682,
    "mobilenetv2_compound": 2_236_682 + 2 * 7136,
    **name_counts_by_depth("resnet{}_w120", 40_907_650, 57_814_690, 82_566_850, 149_250_370, 204_171_970),
    **name_counts_by_depth("rphm{}", 40_877_055, 57_784_095, 82_536_255),
    **name_counts_by_depth("qcnn{}", 10_298_290, 14_536_930, 20_745_490),
    **name_counts_by_depth("qphm{}", 10_267_695, 14_506_335, 20_714_895),
    **name_counts_by_depth("vcnn{}", 13_699_090, 19_345_330, 27_614_290),
    **name_counts_by_depth("vphm{}", 13_668_495, 19_314_735, 27_583_695),
    **name_counts_by_depth("shnn{}", 6_271_695, 9_265_695, 13_651_695),
    **name_counts_by_depth("resnet{}", 13_696_552, 18_509_608, 25_557_032),
    **name_counts_by_depth("axial{}", 5_944_936, 8_232_104, 11_586_216),
    **name_counts_by_depth("quate1_{}", 6_099_848, 8_459_080, 11_919_048),
    **name_counts_by_depth("quate2_{}", 5_331_912, 7_691_144, 11_151_112),
    **name_counts_by_depth("repaa{}", 3_237_064, 4_676_360, 6_789_384),
    **name_counts_by_depth("rcn{}", 9_200_770, 13_196_290, 19_050_370, 34_848_130, 47_865_730),
    # No count is published: the stem, the head, two 1×1s in three stages, and 10 for each channel of a block.
    **{
        f"rcn{depth}": 3480 + 9610 + 2 * (604_800 + 2 * 1680) + 10 * (2 * channels - 840)
        for depth, channels in ((18, 3600), (34, 7080))
    },
    "wrn28_10": 36_479_194,
    "mobilenet": 3_217_226,
    "rc_mobilenet": 3_212_266,
    "squeezenext": 588_666,
    "rc_squeezenext": 306_826,
    "efficientnetv2_b0": 5_871_514,
    "rc_efficientnetv2_b0": 5_858_554,
    "cmt": 8_149_356,
    "rc_cmt": 8_149_356,
    **dict.fromkeys(["tinycnn", "tinycnn_adder", "tinycnn_minplus"], 34_282),
    "tinycnn_compound": 34_282 + 2 * (32 * 32 + 32 * 48 + 48 * 64),
    "tinycnn_quaternion": 34_282 - 5 * (32 * 32 + 32 * 48 + 48 * 64) * 3 // 4,
    **dict.fromkeys(["resnet8", "resnet8_adder", "resnet8_minplus"], 78_042),
    "resnet8_compound": 78_042 + 2 * 8192,
    "resnet8_quaternion": 78_042 - 9 * 8192 * 3 // 4,
    "ds_cnn": 23_050,
    "unet": 14_329_659 - 145,  # Published for 11 classes.
    # The backbone; the pyramid's 3×3s, 1×1s and norms; the rest of the head; the auxiliary head.
    "deeplabv3": 11_176_512 + 3_538_944 + 589_824 + 3072 + 592_906 + 148_234,
    "srcnn": 57_281,
    "vdsr": 664_704,
    "drcn": 2560 + 3 * 590_080 + 2305 + 16,
    "drrn": 297_216,
    "rcrn": 18_182,
}
FAMILIES = [
    *["resnet18_compound", "resnet18_parallel_i", "resnet18_adder", "mobilenetv2_compound"],
    *["qphm26", "vcnn26"],
    *["shnn26", "axial26", "quate2_26", "repaa26", "rcn18", "rcn26", "wrn28_10", "rc_mobilenet"],
    *["rc_squeezenext", "rc_efficientnetv2_b0", "rc_cmt", "lenet_parallel"],
]


def count_parameters(name, classes=10, in_shape=None, **options):
    options |= {"learn_signs": False} if name.startswith(("vcnn", "vphm", "shnn")) else {}
    with torch.device("meta"):
        return sum(p.numel() for p in fc.create_model(name, classes, in_shape, **options).parameters())


def get_small_model_options(name):
    return {"width": 1 if name.startswith("lenet") else 0.125}


@pytest.mark.parametrize("name", MODEL_REGISTRY)
def test_parameter_count_matches_expected(name):
    assert count_parameters(name, 1000 if MODEL_REGISTRY[name].in_shape[1] == 224 else 10) == COUNTS[name]


@pytest.fixture(scope="module")
def template_config(tmp_path_factory):
    """Return the config.json of a run with 7 classes."""
    directory = tmp_path_factory.mktemp("template")
    images, labels = np.zeros((14, 12, 12), np.uint8), np.arange(14) % 7
    data = directory / "data.npz"
    np.savez(data, train_images=images, train_labels=labels, test_images=images + 1, test_labels=labels)
    run = fc.train("lenet", data, max_steps=1, out=directory / "run", device="cpu", progress=False)
    return json.loads((run.path / "config.json").read_text(encoding="utf-8"))


# A deeper variant repeats the blocks of the shallowest one.
@pytest.mark.parametrize(
    "name", mark_slow_unless(lambda name: not re.search("34|35|50|101|152", name), MODEL_REGISTRY)
)
def test_model_backpropagates_and_reloads_from_a_run(name, template_config, tmp_path):
    options, task = get_small_model_options(name), MODEL_REGISTRY[name].task
    model, images = fc.create_model(name, 7, (2, 17, 20), **options), torch.randn(3, 2, 17, 20)
    outputs = model(images)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    sum(output.square().mean() for output in outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())

    model_config = {"name": name, "in_shape": (2, 17, 20), "options": options, "convert": None}
    (tmp_path / "config.json").write_text(json.dumps(template_config | {"model": model_config}))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    expected_shapes = {"classify": (3, 7), "segment": (3, 7, 17, 20), "upscale": images.shape}
    with torch.no_grad():
        logits = model.eval()(images)
        assert logits.shape == expected_shapes[task]
        assert_close(fc.load(tmp_path)(images), logits)
        if task == "classify":
            heights = [features.shape[2] for features in model.stage_features(images)]
            assert heights == sorted(heights, reverse=True)
            assert len(set(heights)) > 1 or name == "ds_cnn"  # It downsamples only in its stem.


@pytest.mark.parametrize(
    ("name", "classes", "options", "expected"),
    [
        ("qcnn35", 1000, {"width": 128 / 120, "stem": "strided"}, 20_587_880),
        ("qphm50", 1000, {"width": 128 / 120, "stem": "strided", "head_n": 4}, 24_577_960),
        ("qphm26", 100, {}, 10_336_905),
        ("shnn50", 10, {"expansion": 4}, 19_623_855),
        ("rcn26", 100, {"width": 10}, 914_103_700),
        ("rc_mobilenet", 10, {"width": 0.5}, 821_242),
        ("rc_mobilenet", 10, {"kernel_size": 5}, 3_212_266 + 2 * 9920),
        ("rc_squeezenext", 100, {"width": 2}, 1_205_092),
        ("cmt", 1000, {"in_shape": (3, 160, 160)}, 9_492_426),
        ("mobilenetv2_compound", 10, {"mix": "1p"}, 2_236_682 + 7136),
        ("mobilenetv2_compound", 10, {"mix": "0p"}, 2_236_682),
        ("resnet18", 10, {"stem": "small"}, 11_181_642 - 3 * 64 * 40),
    ],
)
def test_options_give_expected_parameter_count(name, classes, options, expected):
    assert count_parameters(name, classes, **options) == expected


@pytest.mark.parametrize(
    "name", mark_slow_unless(lambda name: not re.search("adder|_i$|quate2|cmt|b0", name), FAMILIES)
)
def test_model_overfits_one_batch(name):
    model = fc.create_model(name, 4, (3, 16, 16), **get_small_model_options(name)).to(
        memory_format=torch.channels_last
    )
    images, labels = torch.randn(8, 3, 16, 16), torch.arange(8) % 4
    optimizer = torch.optim.Adam(model.parameters(), 3e-2 if "adder" in name else 3e-3, fused=True)
    for _ in range(150):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        if loss < 0.2:
            break
        loss.backward()
        fc.nn.scale_adder_gradients(model)
        optimizer.step()
    assert loss < 0.2


@pytest.mark.parametrize(("name", "options"), [("repaa26", {}), ("axial26", {"span": 3}), ("cmt", {})])
def test_attention_models_accept_other_input_sizes(name, options):
    model = fc.create_model(name, 5, (3, 32, 32), width=0.125, **options)
    for size in [(70, 45), (9, 32)]:
        assert model(torch.randn(2, 3, *size)).shape == (2, 5)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_baseline_resnets_match_torchvision(name):
    model, reference = fc.create_model(name).eval(), torchvision.models.get_model(name, num_classes=10).eval()
    model.load_state_dict(dict(zip(model.state_dict(), reference.state_dict().values(), strict=True)))
    images = torch.randn(2, 3, 40, 40)
    assert_close(model(images), reference(images))


@pytest.mark.parametrize("name", ["resnet18_parallel_i", "mobilenetv2_compound"])
def test_tropical_blocks_have_no_activation(name):
    model = fc.create_model(name, width=0.125)
    assert not any(isinstance(layer, nn.ReLU | nn.ReLU6) for layer in model.stages.modules())
