import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from frugalconv.ops.window import check_input_size, make_window


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(*(st.integers(1, 5) for _ in range(4)), st.integers(0, 9))
def test_neutral_padding_raises_only_if_a_window_lies_outside_the_input(
    length, kernel, stride, dilation, padding
):
    window = make_window(1, kernel, stride, padding, dilation)
    is_valid = (
        window.get_output_size([length])[0] > 0 and window.unfold_input(torch.ones(length)).any(-1).all()
    )
    try:
        check_input_size(window, [length], "neutral")
    except ValueError:
        assert not is_valid
    else:
        assert is_valid
