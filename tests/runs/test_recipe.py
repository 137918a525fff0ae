import pytest
import torch

from frugalconv import UsageError
from frugalconv.runs.recipe import BUILTIN_RECIPES, RECIPE_KEYS, load_recipe
from frugalconv.training.optimizer import build_optimizer, get_learning_rate
from frugalconv.training.setting_parser import parse_setting


def test_lenet_2d_recipe_matches_paper():
    recipe = load_recipe("lenet_2d")
    assert (recipe.epochs, recipe.batch_size, recipe.optimizer, recipe.validation_share) == (
        50,
        64,
        "adam",
        0,
    )
    assert [get_learning_rate(recipe, epoch) for epoch in range(3)] == pytest.approx([1e-3, 9e-4, 8.1e-4])


def test_milestones_scale_with_epochs():
    recipe = load_recipe("lenet_3d", epochs=4)
    assert [get_learning_rate(recipe, epoch) for epoch in range(4)] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])


def test_load_recipe_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "recipe.toml").write_bytes(b'\xef\xbb\xbfoptimizer = "sgd"\r\nepochs = 3\r\n')
    recipe = load_recipe(tmp_path / "recipe.toml")
    assert (recipe.optimizer, recipe.epochs) == ("sgd", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs = 0", "epochs must be a positive integer"),
        ("learning_rate = nan", "learning_rate must be"),
        ("milestones = [50, 75]", "fractions of the run"),
        ("epochs = true", "epochs must be a positive integer"),
        ("flip = 1", "flip must be true or false, got 1$"),
        ("zoom = [2, 1]", r"zoom must be \[\] or \[min, max\]"),
        ("size = [1, 2, 3, 4]", "size must be a length"),
        ("sample_rate = 5", "sample_rate must be from 100"),
        ("ignore_label = 'red'", "ignore_label must be a mask's value"),
        ("class_weights = [1, -1]", "class_weights must be 'balanced'"),
        ("batchsize = 3", "Did you mean 'batch_size'"),
        ("epochs: 3", "not TOML.*line 1"),
    ],
)
def test_load_recipe_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe(tmp_path / "recipe.toml")


def test_schedule_has_warmup_then_cosine_decay():
    recipe = load_recipe("cifar")
    rates = [get_learning_rate(recipe, epoch, 0, 10**9) for epoch in (0, 5, 10, 45, 80, 150)]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.0853553, 0.05, 0], abs=1e-7)
    short = load_recipe("cifar", epochs=3)
    assert [get_learning_rate(short, 0, step, 10) for step in (0, 1)] == pytest.approx([0.025, 0.075])


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_builtin_recipe_loads(name):
    assert get_learning_rate(load_recipe(name), 0) > 0


def test_extends_inherits_base_settings():
    recipe = load_recipe("tropical_resnet_refine")
    assert (recipe.batch_size, recipe.auto_augment) == (32, True)
    assert [get_learning_rate(recipe, epoch) for epoch in (14, 15, 24, 25)] == pytest.approx(
        [0.1, 0.01, 0.01, 0.001]
    )


def test_sgd_momentum_is_zero_after_skipped_first_step(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    weight, scaler = torch.nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimizer = build_optimizer(load_recipe("cifar", weight_decay=0), torch.nn.ParameterList([weight]))
    for slope in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(weight.detach(), torch.full([3], 0.9))


@pytest.mark.parametrize("key", RECIPE_KEYS)
def test_every_setting_describes_its_valid_values(key):
    with pytest.raises(UsageError, match=f"^{key} must be (?!None).*, got b'invalid'$"):
        load_recipe("plain", **{key: b"invalid"})


def test_adamw_decouples_weight_decay():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.zeros(1)
    recipe = load_recipe("plain", optimizer="adamw", learning_rate=0.1, weight_decay=0.5)
    build_optimizer(recipe, torch.nn.ParameterList([weight])).step()
    assert weight.item() == pytest.approx(1 - 0.1 * 0.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Balanced", "balanced"), ("1,2.5", (1, 2.5)), ("{Cat=2, dog=1}", {"Cat": 2, "dog": 1})],
)
def test_class_weights_parse_from_command_line(text, expected):
    assert load_recipe("plain", **dict([parse_setting(f"class_weights={text}")])).class_weights == expected
