import inspect
import re

import pytest

import frugalconv as fc

EXPORTS = {
    name: getattr(namespace, name)
    for namespace in (fc.nn, fc.nn.functional)
    for name in namespace.__all__
    if name != "functional"
} | {name: getattr(fc, name) for name in ("create_model", "list_models", "register_model")}


@pytest.mark.parametrize("name", EXPORTS)
def test_docstring_describes_every_parameter_and_the_output(name):
    export = EXPORTS[name]
    docstring, signature = inspect.cleandoc(export.__doc__), inspect.signature(export)
    arguments_section = docstring.partition("\nArgs:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    \**(\w+): ", arguments_section, re.MULTILINE) == list(signature.parameters)
    assert not re.search(r"\{\w+\}", docstring)
    if inspect.isclass(export):
        assert "\nShape:\n" in docstring
    elif signature.return_annotation is not None:
        assert "\nReturns:\n" in docstring


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("MaxPlusMinConv3d", ["3-D max-plus", "min(max(input", "(N, in_channels, D, H, W)"]),
        ("MinPlusSumConv1d", ["1-D min-plus", "sum(min(input", "(out_channels, L_out)"]),
        ("ParallelMinMaxPlusSumConv2d1p", ["2-D", "min_weight", 'Always `"complementary"`']),
        ("CompoundConv2d", ['"opposite"']),
        ("OctonionConv1d", ["1-D octonion", "always 8"]),
        ("VectormapLinear", ["signs[a, b]", "default 3"]),
    ],
)
def test_generated_docstring_matches_its_class(name, phrases):
    assert [phrase for phrase in phrases if phrase not in EXPORTS[name].__doc__] == []


def test_docstring_expansion_accepts_stripped_docstrings():
    """`python -OO` sets every `__doc__` to None."""
    base = type("Base", (), {})
    subclass = type("Subclass", (base,), {"dims": 2})
    fc.nn.docstrings.document_subclasses(base)
    assert subclass.__doc__ == fc.nn.docstrings.expand_docstring(lambda: None).__doc__ == ""
