"""The forward kernel's arithmetic in int16.

A 32-bit lane holds two adjacent input channels, which doubles the throughput of additions and comparisons.
One instruction multiplies both channels by their gains and sums the products in int32.
"""

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.loop_nest import ChannelBlock, LoopNest
from frugalconv.ops.cpu.simd import INT16, INT32, Operand, Pointer, Value, emit_loop, select
from frugalconv.ops.tropical.cpu.register_tile import EXTREMUM_OPS, KernelConfig, Parameter, RegisterTile

_REDUCTION_IDENTITY = {"min": 2**15 - 1, "max": -(2**15), "sum": 0}


class Int16RegisterTile(RegisterTile):
    """Weights and gains have shape (out_channels, input channel pairs, taps, 2).

    The last parameter has a row (input factor, input limit), then a row (scale, bias) per output channel.
    """

    channels_per_lane = 2

    def __init__(self, config: KernelConfig, nest: LoopNest) -> None:
        super().__init__(config, nest)
        self._int32_type = simd.replace_element_type(nest.vector_type, INT32)
        self.operand_type = simd.get_vector_type(INT16)
        self.accumulator_type = self._int32_type if config.form.reduction == "sum" else self.operand_type
        self._quantization = nest.make_pointer(nest.parameters[-1].address)

    def pack_input(self, block: ChannelBlock) -> None:
        """Quantize the staged channels, and pack them in pairs at the start of the buffer."""
        factor, limit, odd_start = self._quantization[0], self._quantization[1], block.in_start & 1
        for pair in emit_loop(0, (block.in_count + odd_start + 1) // 2):
            channels = (
                simd.minimum(simd.maximum(pair * 2 + half - odd_start, 0), block.in_count - 1)
                for half in (0, 1)
            )
            planes = [block.input + channel * self.plan.in_plane_size for channel in channels]
            target = (block.input + pair * self.plan.in_plane_size).bitcast(self._int32_type)
            for slot in emit_loop(0, self.plan.in_plane_size):
                low, high = (
                    simd.round_to_int32(simd.clamp(plane[slot] * factor, limit * -1, limit))
                    for plane in planes
                )
                target[slot] = low & 0xFFFF | high << 16

    def set_channel_mask(self, channel: Value, start: Value, stop: Value) -> None:
        """Mask out the half of the first or last pair that is outside the channels `[start, stop)`."""
        mask = select(channel < start, 0, 0xFFFF) | select(channel + 1 < stop, -0x10000, 0)
        self._channel_mask = simd.broadcast(mask.truncate(32), self._int32_type).bitcast(self.operand_type)

    def get_identity(self) -> float:
        return _REDUCTION_IDENTITY[self.config.form.reduction]

    def add(self, left: Value, right: Value) -> Value:
        return left + right

    def _load_pairs(
        self, parameter: Parameter, out_channel: Value, channel: Value, tap_count: Operand, tap: Operand
    ) -> list[Value]:
        stride = (self.plan.in_per_group + 1) // 2 * tap_count
        base = Pointer(parameter.address, INT32) + (out_channel * stride + channel // 2 * tap_count + tap)
        pairs = (simd.broadcast(base[stride * column], self._int32_type) for column in self.columns)
        return [pair.bitcast(self.operand_type) for pair in pairs]

    def load_weights(
        self, weight: Parameter, out_channel: Value, channel: Value, tap: Operand
    ) -> list[Value]:
        return self._load_pairs(weight, out_channel, channel, self.tap_count, tap)

    def load_gains(self, gain: Parameter, out_channel: Value, channel: Value) -> list[Value]:
        return [pair & self._channel_mask for pair in self._load_pairs(gain, out_channel, channel, 1, 0)]

    def accumulate_product(self, extremum: Value, gain: Value, total: Value) -> Value:
        return total + simd.emit_pairwise_dot(extremum, gain)

    def accumulate_sum(self, extremum: Value, total: Value) -> Value:
        return self.accumulate_product(extremum, simd.emit_barrier(self._channel_mask & 1), total)

    def accumulate_extremum(self, extremum: Value, total: Value) -> Value:
        masked = extremum & self._channel_mask | ~self._channel_mask & self.get_identity()
        return EXTREMUM_OPS[self.config.form.reduction](total, masked)

    def emit_epilogue(self, total: Value, out_channel: Value, is_last: Value) -> Value:
        reduced = total = total.bitcast(self._int32_type)
        if (reduction := self.config.form.reduction) != "sum":
            reduced = EXTREMUM_OPS[reduction](total << 16 >> 16, total >> 16)
        scale, bias = (self._quantization[(out_channel + 1) * 2 + field] for field in range(2))
        dequantized = simd.fma(reduced.to_float(self.nest.vector_type), scale, bias)
        return select(is_last, dequantized, total.bitcast(self.nest.vector_type))
