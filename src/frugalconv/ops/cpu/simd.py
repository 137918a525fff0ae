"""An embedded language that generates LLVM IR for SIMD kernels.

A kernel emitter is a Python function that runs once, while Numba compiles the kernel. Arithmetic on a `Value`
emits an instruction, `emit_loop` and `emit_if` emit branches, and Python's `for` and `if` unroll and
specialise. That keeps a tile in registers however it is indexed, which Numba's vectoriser cannot guarantee.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from frugalconv.ops.cpu.target import VECTOR_BYTES, X86

type Type = Any
type Operand = Value | float

INDEX = ir.IntType(64)
INT32 = ir.IntType(32)
INT16 = ir.IntType(16)
BOOL = ir.IntType(1)
_FLOAT_TYPES = {32: ir.FloatType(), 64: ir.DoubleType()}

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def get_float_vector_type(bits: int) -> Type:
    return get_vector_type(_FLOAT_TYPES[bits])


def get_vector_type(element: Type) -> Type:
    """Return the vector of `element` that fills one register."""
    return ir.VectorType(element, 8 * VECTOR_BYTES // get_bit_width(element))


def replace_element_type(type: Type, element: Type) -> Type:
    return ir.VectorType(element, type.count) if isinstance(type, ir.VectorType) else element


def _get_element_type(type: Type) -> Type:
    return type.element if isinstance(type, ir.VectorType) else type


def _is_float(type: Type) -> bool:
    return not isinstance(_get_element_type(type), ir.IntType)


def get_bit_width(type: Type) -> int:
    """Return the width of one element of `type`."""
    element = _get_element_type(type)
    if _is_float(type):
        return next(bits for bits, float_type in _FLOAT_TYPES.items() if float_type == element)
    return element.width


def _make_operator(int_opcode: str, float_opcode: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit_operation(left: "Value", right: Operand) -> "Value":
        operands = _broadcast_operands(left, right)
        opcode = float_opcode if _is_float(left.type) else int_opcode
        return Value(getattr(builder.get(), opcode)(*operands))

    return emit_operation


def _make_comparison(predicate: str) -> Callable[["Value", Operand], "Value"]:
    def emit_comparison(left: "Value", right: Operand) -> "Value":
        compare = builder.get().fcmp_ordered if _is_float(left.type) else builder.get().icmp_signed
        return Value(compare(predicate, *_broadcast_operands(left, right)))

    return emit_comparison


class Value:
    """A scalar or vector SSA value. Python numbers and scalars broadcast to vectors."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        self.type = llvm.type

    __add__ = _make_operator("add", "fadd")
    __sub__ = _make_operator("sub", "fsub")
    __mul__ = _make_operator("mul", "fmul")
    __truediv__ = _make_operator("", "fdiv")
    __floordiv__ = _make_operator("udiv")
    __mod__ = _make_operator("urem")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __xor__ = _make_operator("xor")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("ashr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    equals = _make_comparison("==")

    def __invert__(self) -> "Value":
        return Value(builder.get().not_(self.llvm))

    def __bool__(self) -> bool:
        raise TypeError(f"a Value of type {self.type} is unknown at compile time: use emit_if() or select()")

    def is_nan(self) -> "Value":
        return Value(builder.get().fcmp_unordered("uno", self.llvm, self.llvm))

    def bitcast(self, type: Type) -> "Value":
        return Value(builder.get().bitcast(self.llvm, type))

    def bitcast_to_int(self) -> "Value":
        return self.bitcast(replace_element_type(self.type, ir.IntType(get_bit_width(self.type))))

    def truncate(self, bits: int) -> "Value":
        return Value(builder.get().trunc(self.llvm, replace_element_type(self.type, ir.IntType(bits))))

    def sign_extend(self, element: Type) -> "Value":
        return Value(builder.get().sext(self.llvm, replace_element_type(self.type, element)))

    def to_float(self, type: Type) -> "Value":
        float_type = replace_element_type(self.type, _get_element_type(type))
        return broadcast(Value(builder.get().sitofp(self.llvm, float_type)), type)

    def any(self) -> "Value":
        return ~self.bitcast(ir.IntType(self.type.count)).equals(0)


def broadcast(operand: Operand, type: Type) -> Value:
    """Return a Python number as a constant of `type`, or a scalar `Value` repeated in every lane."""
    if not isinstance(operand, Value):
        is_vector = isinstance(type, ir.VectorType)
        return Value(ir.Constant(type, [operand] * type.count if is_vector else operand))
    if operand.type == type:
        return operand
    first_lane = Value(builder.get().insert_element(ir.Constant(type, None), operand.llvm, INT32(0)))
    return shuffle(first_lane, first_lane, [0] * type.count)


def make_zero(type: Type) -> Value:
    return broadcast(0, type)


def _broadcast_operands(*operands: Operand) -> list[ir.Value]:
    types = [operand.type for operand in operands if isinstance(operand, Value)] or [INDEX]
    common_type = max(types, key=lambda type: isinstance(type, ir.VectorType))
    return [broadcast(operand, common_type).llvm for operand in operands]


def _emit_elementwise(name: str, *operands: Operand, fastmath: Sequence[str] = ()) -> Value:
    arguments = _broadcast_operands(*operands)
    type = arguments[0].type
    return Value(_emit_intrinsic(f"{name}.{_mangle_type(type)}", type, arguments, fastmath))


def _mangle_type(type: Type) -> str:
    lanes = f"v{type.count}" if isinstance(type, ir.VectorType) else ""
    return f"{lanes}{'f' if _is_float(type) else 'i'}{get_bit_width(type)}"


def _emit_intrinsic(name: str, type: Type, arguments: list[ir.Value], fastmath: Sequence[str] = ()) -> Any:
    signature = ir.FunctionType(type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.get().module, signature, f"llvm.{name}")
    return builder.get().call(function, arguments, fastmath=fastmath)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return Value(builder.get().select(condition.llvm, *_broadcast_operands(if_true, if_false)))


def minimum(left: Value, right: Operand) -> Value:
    return _emit_extremum("min", left, right)


def maximum(left: Value, right: Operand) -> Value:
    return _emit_extremum("max", left, right)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def _emit_extremum(name: str, left: Value, right: Operand) -> Value:
    """Emit a minimum or maximum that is one instruction on every target, and therefore undefined for NaN."""
    if _is_float(left.type):
        return _emit_elementwise(f"{name}num", left, right, fastmath=("nnan", "nsz"))
    return _emit_elementwise(f"s{name}", left, right)


def fabs(value: Value) -> Value:
    return _emit_elementwise("fabs", value)


def fma(left: Value, right: Operand, addend: Operand) -> Value:
    """Emit `left * right + addend`, fused if the target has the instruction."""
    return _emit_elementwise("fmuladd", left, right, addend)


def round_to_int32(value: Value) -> Value:
    """Round to nearest, ties to even."""
    rounded = _emit_elementwise("roundeven", value)
    return Value(builder.get().fptosi(rounded.llvm, replace_element_type(value.type, INT32)))


def emit_pairwise_dot(left: Value, right: Value) -> Value:
    """Emit int32 sums of adjacent int16 products. LLVM matches this pattern to one instruction (pmaddwd)."""
    products = left.sign_extend(INT32) * right.sign_extend(INT32)
    even, odd = (shuffle(products, products, range(first, left.type.count, 2)) for first in (0, 1))
    return even + odd


def emit_barrier(value: Value) -> Value:
    """Emit an optimization barrier: `value` is computed before later loads and stores, and is opaque to LLVM.

    On x86 LLVM otherwise hoists the loads and addresses of a whole window, and spills the register tile.
    """
    if not X86:
        return value
    constraint = "=v,0" if isinstance(value.type, ir.VectorType) else "=r,0"
    signature = ir.FunctionType(value.type, [value.type])
    return Value(builder.get().asm(signature, "", constraint, [value.llvm], side_effect=True))


def shuffle(left: Value, right: Value, indices: Sequence[int]) -> Value:
    """Select the lanes at `indices` from the concatenation of `left` and `right`."""
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
    return Value(builder.get().shuffle_vector(left.llvm, right.llvm, mask))


def emit_lane_mask(type: Type, count: Value) -> Value:
    """Emit a mask of the first `count` lanes of a vector of `type`."""
    lane_indices = Value(ir.Constant(replace_element_type(type, INT32), list(range(type.count))))
    return lane_indices < count.truncate(32)


class Pointer:
    """A pointer to scalars or vectors of `type`. Offsets are in units of `type`."""

    def __init__(self, address: Value, type: Type) -> None:
        convert = builder.get().inttoptr if address.type == INDEX else builder.get().bitcast
        self.llvm = convert(address.llvm, type.as_pointer())
        self.type = type
        self.alignment = max(1, get_bit_width(type) // 8)

    @property
    def address(self) -> Value:
        return Value(builder.get().ptrtoint(self.llvm, INDEX))

    def emit_barrier(self) -> "Pointer":
        return Pointer(emit_barrier(self.address), self.type)

    def bitcast(self, type: Type) -> "Pointer":
        return Pointer(Value(self.llvm), type)

    def __add__(self, offset: Operand) -> "Pointer":
        return Pointer(Value(builder.get().gep(self.llvm, [broadcast(offset, INDEX).llvm])), self.type)

    def add_bytes(self, offset: Value) -> "Pointer":
        return (self.bitcast(ir.IntType(8)) + offset).bitcast(self.type)

    def __getitem__(self, offset: Operand) -> Value:
        return Value(builder.get().load((self + offset).llvm, align=self.alignment))

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        builder.get().store(broadcast(value, self.type).llvm, (self + offset).llvm, align=self.alignment)

    def load(self, mask: Value | None, passthrough: Value) -> Value:
        """Load the lanes in `mask` (all if None). The others access no memory and come from `passthrough`."""
        if mask is None:
            return self[0]
        arguments = [self.llvm, INT32(self.alignment), mask.llvm, passthrough.llvm]
        return Value(_emit_intrinsic(f"masked.load.{_mangle_type(self.type)}.p0", self.type, arguments))

    def store(self, mask: Value | None, value: Value) -> None:
        if mask is None:
            self[0] = value
        else:
            arguments = [value.llvm, self.llvm, INT32(self.alignment), mask.llvm]
            _emit_intrinsic(f"masked.store.{_mangle_type(self.type)}.p0", ir.VoidType(), arguments)

    def prefetch(self) -> None:
        """Prefetch into the L2 cache. The address need not be valid."""
        arguments = [self.bitcast(ir.IntType(8)).llvm, INT32(0), INT32(2), INT32(1)]
        _emit_intrinsic("prefetch.p0", ir.VoidType(), arguments)

    def fetch_and_increment(self) -> Value:
        """Add 1 atomically, and return the previous value."""
        return Value(builder.get().atomic_rmw("add", self.llvm, self.type(1), "monotonic"))


def alloca(type: Type, count: int = 1) -> Pointer:
    return Pointer(Value(cgutils.alloca_once(builder.get(), type, count)), type)


class Variable:
    """A value that is reassigned inside a loop or a branch. LLVM promotes its stack slot to a register."""

    def __init__(self, value: Value) -> None:
        self._slot = alloca(value.type)
        self.value = value

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._slot[0] = value


def emit_while(emit_next_index: Callable[[], Value], stop: Value) -> Iterator[Value]:
    """Emit `while (index := emit_next_index()) < stop` around the body of the caller's `for` statement."""
    ir_builder = builder.get()
    header, body, exit_block = (ir_builder.append_basic_block() for _ in range(3))
    ir_builder.branch(header)
    ir_builder.position_at_end(header)
    index = emit_next_index()
    ir_builder.cbranch((index < stop).llvm, body, exit_block)
    ir_builder.position_at_end(body)
    yield index
    # Emitters unroll explicitly; further unrolling by LLVM only costs compile time and registers.
    ir_builder.branch(header).set_metadata("llvm.loop", _make_no_unroll_metadata(ir_builder.module))
    ir_builder.position_at_end(exit_block)


def _make_no_unroll_metadata(module: ir.Module) -> ir.MDValue:
    # Loop metadata must start with a self-reference, which add_metadata cannot build.
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    return node


def emit_loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Emit a loop over `range(start, stop, step)` around the body of the caller's `for` statement."""
    counter = Variable(broadcast(start, INDEX))
    for index in emit_while(lambda: counter.value, broadcast(stop, INDEX)):
        yield index
        counter.value = index + step


@contextmanager
def emit_if(condition: Value) -> Iterator[None]:
    with builder.get().if_then(condition.llvm):
        yield


def emit_call(kernel_address: Value, *arguments: Operand) -> None:
    """Emit a call to a separately compiled kernel."""
    frame = alloca(INDEX, len(arguments))
    for index, argument in enumerate(arguments):
        frame[index] = argument
    signature = ir.FunctionType(ir.VoidType(), [frame.llvm.type])
    builder.get().call(builder.get().inttoptr(kernel_address.llvm, signature.as_pointer()), [frame.llvm])
