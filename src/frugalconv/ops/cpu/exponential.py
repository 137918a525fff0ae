"""A vectorised exponential. The `llvm.exp` intrinsic would call the C library for each lane."""

import math

from frugalconv.ops.cpu.simd import Value, broadcast, fma, get_bit_width, select

# By bit width: mantissa bits, exponent bias, polynomial degree, and a minimum input that avoids denormals.
_FORMATS = {32: (23, 127, 7, -60.0), 64: (52, 1023, 13, -500.0)}
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.121944400546905827679e-4  # Multiples of the high part are exact.


def emit_exp(value: Value) -> Value:
    """Emit `exp(value)` for `value <= 0`. Very negative input is clamped, and NaN propagates."""
    mantissa_bits, bias, degree, min_input = _FORMATS[get_bit_width(value.type)]
    value = select(value < min_input, min_input, value)
    # Adding this constant rounds to an integer, and leaves the biased exponent in the low mantissa bits.
    magic = 1.5 * 2**mantissa_bits + bias
    rounded = fma(value, 1 / math.log(2), magic)
    remainder = fma(rounded - magic, -_LN2_LOW, fma(rounded - magic, -_LN2_HIGH, value))
    polynomial = broadcast(1 / math.factorial(degree), value.type)
    for power in reversed(range(degree)):
        polynomial = fma(polynomial, remainder, 1 / math.factorial(power))
    return polynomial * (rounded.bitcast_to_int() << mantissa_bits).bitcast(value.type)
