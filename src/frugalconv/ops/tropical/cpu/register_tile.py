"""The register tile's loads and arithmetic, used by the forward and backward kernels."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import NamedTuple

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.loop_nest import ChannelBlock, KernelMode, LoopNest, ParameterDescriptor
from frugalconv.ops.cpu.plan import TapConfig
from frugalconv.ops.cpu.simd import INDEX, Operand, Pointer, Value, Variable, emit_barrier, emit_loop, select
from frugalconv.ops.cpu.target import AVX512, X86_FMA
from frugalconv.ops.tropical.form import Extreme, TropicalForm

type Parameter = ParameterDescriptor[Value]
type TapOperands = Iterator[tuple[Cell, Value, Value]]

REDUCTION_IDENTITY = {"min": math.inf, "max": -math.inf, "sum": 0}
EXTREMUM_OPS = {"min": simd.minimum, "max": simd.maximum}
GAIN_INDEX = {"min": 0, "max": 1}


class Cell(NamedTuple):
    row: int
    column: int


class KernelConfig(NamedTuple):
    """The compile-time constants of a kernel."""

    form: TropicalForm
    bits: int
    mode: KernelMode
    taps: TapConfig
    channels_last_weights: bool
    tile_rows: int
    tile_columns: int
    int16: bool = False  # The input is staged as float32, then quantized to int16.


class RegisterTile:
    """Rows are output positions and columns are output channels. Each step covers one input channel."""

    channels_per_lane = 1

    def __init__(self, config: KernelConfig, nest: LoopNest) -> None:
        self.config, self.nest, self.plan, self.zero = config, nest, nest.plan, nest.zero
        self.rows, self.columns = range(config.tile_rows), range(config.tile_columns)
        self.cells = [Cell(row, column) for row in self.rows for column in self.columns]
        unroll_count = config.taps.unroll_count
        self.tap_count: int | Value = unroll_count or nest.plan.tap_count
        self.emit_tap_loop: Callable[..., Iterable[int | Value]] = range if unroll_count else emit_loop
        self.operand_type = self.accumulator_type = nest.vector_type
        self._one = select(nest.plan.tap_count > 0, self.zero + 1, 0)  # A 1 that LLVM cannot constant-fold.
        self._tap_offsets = Pointer(nest.plan.tap_offsets, INDEX)
        self._unrolled_offsets = [self._tap_offsets[tap] for tap in range(unroll_count)]

    def pack_input(self, block: ChannelBlock) -> None:
        """Convert the staged input to `operand_type`. Floats need no conversion."""

    def set_channel_mask(self, channel: Value, start: Value, stop: Value) -> None:
        """Prepare the step at `channel`. One channel per lane needs no mask."""

    def get_identity(self) -> float:
        return REDUCTION_IDENTITY[self.config.form.reduction]

    def accumulate_product(self, extremum: Value, gain: Value, total: Value) -> Value:
        return simd.fma(extremum, gain, total)

    def accumulate_sum(self, extremum: Value, total: Value) -> Value:
        return self.add(extremum, total) if self.config.taps.unroll_count == 1 else total + extremum

    def accumulate_extremum(self, extremum: Value, total: Value) -> Value:
        if self.config.mode.nan_safe:
            return select(self.is_better(self.config.form.reduction, extremum, total), extremum, total)
        return EXTREMUM_OPS[self.config.form.reduction](total, extremum)

    def emit_epilogue(self, total: Value, out_channel: Value, is_last: Value) -> Value:
        """Return the value to store: the partial result, or the output if this channel block `is_last`."""
        bias = self.nest.make_pointer(self.nest.parameters[-1].address)[out_channel]
        return total + select(is_last, bias, 0)

    def add(self, left: Value, right: Value) -> Value:
        """Emit exactly `left + right` as an FMA. On Zen, FMA does not use the pipes of min and max."""
        return simd.fma(left, self._one, right) if X86_FMA else left + right

    def subtract(self, left: Value, right: Value) -> Value:
        return simd.fma(right, self._one * -1, left) if X86_FMA else left - right

    def _load_columns(self, parameter: Parameter, index: Value, stride: Value) -> list[Value]:
        """Load and broadcast `parameter[index + stride * column]` for each column."""
        base = self.nest.make_pointer(parameter.address) + index
        return [simd.broadcast(base[stride * column], self.nest.vector_type) for column in self.columns]

    def load_gains(self, gain: Parameter, out_channel: Value, channel: Value) -> list[Value]:
        channels = self.plan.in_per_group
        return self._load_columns(gain, out_channel * channels + channel, channels)

    def load_weights(
        self, weight: Parameter, out_channel: Value, channel: Value, tap: Operand
    ) -> list[Value]:
        channels, taps = self.plan.in_per_group, self.tap_count
        index = channels * tap + channel if self.config.channels_last_weights else channel * taps + tap
        return self._load_columns(weight, out_channel * channels * taps + index, channels * taps)

    def prefetch_weights(self, block: ChannelBlock, out_index: Value) -> None:
        """Prefetch the next tile's parameters. Their runs are too short for the hardware prefetcher."""
        channels, next_channel = self.plan.in_per_group, block.out_start + out_index + len(self.columns)
        if self.config.channels_last_weights:
            start, stride = block.in_start, channels
        else:
            start, stride = block.in_start * self.tap_count, block.in_count
        weights, gains, _ = self.config.form.split_parameters(self.nest.parameters)
        for out_channel in emit_loop(next_channel, next_channel + len(self.columns)):
            for gain in gains:
                (self.nest.make_pointer(gain.address) + out_channel * channels + block.in_start).prefetch()
            for tap in emit_loop(0, self.tap_count):
                for weight in weights:
                    offset = out_channel * channels * self.tap_count + start + stride * tap
                    (self.nest.make_pointer(weight.address) + offset).prefetch()

    def load_window_offset(self, position: Value) -> Value:
        return Pointer(self.plan.position_offsets, INDEX)[position]

    def get_tap_pointer(self, window: Pointer, tap: int | Value) -> Pointer:
        if isinstance(tap, Value):
            return window.add_bytes(self._tap_offsets[tap])
        index_in_run = tap % self.config.taps.run_length
        if tap != index_in_run:
            window = window.add_bytes(self._unrolled_offsets[tap - index_in_run])
        return window + index_in_run

    def load_tap_operands(
        self, windows: list[Pointer], weights: list[Value], tap: int | Value
    ) -> TapOperands:
        """Yield each cell with its input and its weight at `tap`."""
        for row, window in enumerate(windows):
            input = self.get_tap_pointer(window, tap)[0]
            for column, weight in enumerate(weights):
                yield Cell(row, column), input, weight

    def emit_extrema(
        self,
        kinds: tuple[Extreme, ...],
        windows: list[Pointer],
        load_weights: Callable[[Operand], list[Value]],
    ) -> dict[tuple[Extreme, Cell], Value]:
        """Return each cell's minimum, maximum or both of `input + weight` over the taps."""
        is_pointwise = self.config.taps.unroll_count == 1

        def emit_sums(tap: int | Value) -> TapOperands:
            for cell, input, weight in self.load_tap_operands(windows, load_weights(tap), tap):
                yield cell, input, input + weight if is_pointwise else self.add(input, weight)

        nan_safe, neutral_padding = self.config.mode
        if nan_safe or neutral_padding:
            keys = product(kinds, self.cells)
            best = {(kind, cell): Variable(self.zero + REDUCTION_IDENTITY[kind]) for kind, cell in keys}
            for tap in self.emit_tap_loop(0, self.tap_count):
                for cell, input, candidate in emit_sums(tap):
                    for kind in kinds:
                        current = best[kind, cell]
                        is_better = self.is_better(kind, candidate, current.value)
                        if nan_safe and neutral_padding:  # The sentinel is a NaN that must not propagate.
                            is_better &= ~self.nest.is_sentinel(input)
                        current.value = emit_barrier(select(is_better, candidate, current.value))
        else:
            best = {(kind, cell): Variable(first) for cell, _, first in emit_sums(0) for kind in kinds}
            # Taps are reduced in pairs. An even count visits tap 0 twice, which does not change the result.
            for tap in self.emit_tap_loop(self.tap_count & 1, self.tap_count, 2):
                for (cell, _, first), (_, _, second) in zip(emit_sums(tap), emit_sums(tap + 1), strict=True):
                    for kind, extremum in _emit_pair_extrema(kinds, first, second).items():
                        current = best[kind, cell]
                        current.value = emit_barrier(EXTREMUM_OPS[kind](current.value, extremum))
        return {key: variable.value for key, variable in best.items()}

    def is_better(self, kind: str, candidate: Value, current: Value) -> Value:
        """Compare strictly, so ties keep the first. With `nan_safe`, NaN replaces every number."""
        is_better = candidate < current if kind == "min" else candidate > current
        if self.config.mode.nan_safe:
            is_better |= candidate.is_nan() & ~current.is_nan()
        return is_better


def _emit_pair_extrema(kinds: tuple[Extreme, ...], first: Value, second: Value) -> dict[Extreme, Value]:
    extrema = {kind: EXTREMUM_OPS[kind](first, second) for kind in kinds}
    if len(kinds) == 2 and AVX512:  # max = first ^ second ^ min is one vpternlog, on any of four pipes.
        bits = first.bitcast_to_int() ^ second.bitcast_to_int() ^ extrema["min"].bitcast_to_int()
        extrema["max"] = bits.bitcast(first.type)
    return extrema
