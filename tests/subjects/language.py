"""Small legal kernels, and the answers that Triton's rules give them.

`python language.py interpret` prints as JSON what each gives in the interpreter, beside what it should give.
`python language.py simulate ARCH` does so for the simulator.
`python language.py compile` prints why the compiler's front end rejects each for gfx950, or null.
"""

import json
import math
import operator
import sys
import warnings
from typing import NamedTuple

import torch

from moeverify import interpreter, simulated_gpu
from moeverify.architectures import architecture

if sys.argv[1] == "interpret":
    assert interpreter.start(architecture("gfx950")) == []
if sys.argv[1] == "simulate":
    assert simulated_gpu.start(architecture(sys.argv[2])) == []

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
NAN, WRAPPED = math.nan, -(2**31)
FOUR = tl.constexpr(4)
# By name: a function that launches with an output of float64, and the values that it must store there.
EXAMPLES = {}


def launch_gives(*expected, since=(3, 5)):
    def register(launch):
        if since <= VERSION:
            EXAMPLES[launch.__name__] = launch, expected

    return register


def gives(*expected, since=(3, 5)):
    """For a function of the block x = [3, -7, 0, 5], and of the scalar n = -7."""

    def register(function):
        def launch(out):
            _store_result[(1,)](out, torch.tensor([3, -7, 0, 5], dtype=torch.int32), -7, example)

        example, launch.__name__ = triton.jit(function), function.__name__
        launch_gives(*expected, since=since)(launch)

    return register


@triton.jit
def _store_result(out, source, n, EXAMPLE: tl.constexpr):
    _store(out, EXAMPLE(tl.load(source + tl.arange(0, 4)), n))


@triton.jit
def _store(out, value):
    value = tl.cast(value, tl.float64)
    if len(value.shape) == 0:
        tl.store(out, value)
    else:
        tl.store(out + tl.arange(0, value.numel), tl.reshape(value, [value.numel]))


# Assignments


@gives(WRAPPED)
def annotated_assignment(x, n):
    i: tl.int32 = 1 << 30
    return (i * 2).to(tl.int64)


@gives(-4)
def constant_assignment(x, n):
    I: tl.constexpr = -7
    return I // 2


@gives(-4, since=(3, 8))
def annotation_before_assignment(x, n):
    I: tl.constexpr
    I = -7
    return I // 2


@gives(-3)
def unpacked_constants_become_tensors(x, n):
    a, b = -7, 2
    return a // b


@gives(-3)
def listed_constants_become_tensors(x, n):
    pair = [-7, 2]
    return pair[0] // pair[1]


@triton.jit
def _lower_and_halve(value):
    value -= 10
    return value // 2


@gives(-3)
def augmented_constant_becomes_a_tensor(x, n):
    return _lower_and_halve(3)


@gives(-3, since=(3, 8))
def assignment_expression(x, n):
    return (a := -7) // 2 + 0 * a


# Conditions and loops


@gives(1, 0, 0, 0)
def and_of_blocks(x, n):
    return x > 0 and x < 4


@gives(1, 1, 0, 1)
def or_of_blocks(x, n):
    return x > 0 or x < -4


@gives(0, 1, 1, 0)
def not_of_a_block(x, n):
    return not x > 0


@gives(1, 0, 0, 1)
def scalar_comparison_of_floats_meets_a_block(x, n):
    return (n.to(tl.float32) < 0) & (x > 0)


@gives(0, 1, 1, 0)
def scalar_comparison_of_bf16_is_inverted(x, n):
    return ~((n.to(tl.bfloat16) < 0) & (x > 0))


@gives(-3)
def choice_at_run_time_is_a_tensor(x, n):
    return (-7 if n < 0 else 1) // 2


@triton.jit
def _is_absent(value):
    return value is None


@gives(1)
def constant_none_is_none(x, n):
    NOTHING: tl.constexpr = None
    return _is_absent(NOTHING)


@gives(5)
def negative_zero_is_false(x, n):
    result = 5
    if (n * 0.0).to(tl.bfloat16):
        result = 6
    return result


@gives(0)
def negative_step_at_run_time(x, n):
    turns = 0
    for _ in range(20, 0, n):
        turns += 1
    return turns


@gives(20 + 13 + 6)
def negative_constant_step(x, n):
    total = 0
    for i in tl.range(20, 0, step=-7, num_stages=2):
        total += i
    return total


@gives(2**31)
def unsigned_loop_variable(x, n):
    last = tl.zeros([], tl.int64)
    for i in range((-n).to(tl.uint32), 9):
        last = (i << 28).to(tl.int64)
    return last


@gives(2**31 - 1)
def loop_variable_is_poison_after_its_loop(x, n):
    for i in range(3):
        n += i
    return i


@gives(12)
def constant_defined_in_each_turn(x, n):
    total = 0
    for _ in range(3):
        STEP: tl.constexpr = FOUR
        total += STEP
    return total


@gives(2)
def loop_condition_with_a_hint(x, n):
    while tl.condition(n < 0, disable_licm=True):
        n += 3
    return n


@gives(-7)
def assertions_are_off_without_debug(x, n):
    assert n > 0, "never checked"
    return n


# Functions


@triton.jit
def _constant_by_sign(n):
    if n > 0:
        return 1
    return -7


@gives(-3)
def one_of_two_returned_constants_is_a_tensor(x, n):
    return _constant_by_sign(n) // 2


@triton.jit
def _minus_seven():
    return -7


@gives(-4 if VERSION >= (3, 8) else -3)
def only_returned_constant(x, n):
    return _minus_seven() // 2


@triton.constexpr_function
def _padded(size):
    return 1 << (size - 1).bit_length()


@gives(0, 1, 2, 3)
def constexpr_function_gives_a_constant(x, n):
    return tl.arange(0, _padded(3).value)


@triton.jit
def _scaled(value, by=2, plus=FOUR):
    return value * by + plus.value


@gives(13, -17, 4, 19)
def defaults_and_starred_arguments(x, n):
    arguments = (x,)
    return _scaled(*arguments, by=3)


@gives(1, -7, 0, 1)
def builtin_min_of_a_block(x, n):
    return min(x, 1)


@gives(WRAPPED)
def builtin_max_of_a_scalar_is_a_tensor(x, n):
    return max(n, 1 << 30) * 2


@gives(1)
def literals_are_constants(x, n):
    return isinstance(4, tl.constexpr) == isinstance(FOUR, tl.constexpr)


@gives(32)
def attributes_of_a_constant(x, n):
    DTYPE: tl.constexpr = tl.constexpr(tl.float32)
    return n * 0 + DTYPE.primitive_bitwidth


@triton.jit
def _without_the_language(value):
    return value + 1


def _closure(step):
    @triton.jit
    def add(out):
        _store(out, step(2))

    return add


@launch_gives(3)
def closure(out):
    _closure(_without_the_language)[(1,)](out)


# Tuples and aggregates


class Pair(NamedTuple):
    first: object
    second: object


@gives(-3)
def named_tuple(x, n):
    pair = Pair(-7, second=2)
    return pair.first // pair.second


@gives(-1, -21, -7, 3)
def lists_and_tuples_are_one_type(x, n):
    joined = [x] + (n,)
    doubled = [item * 2 for item in joined]
    return doubled[0] + joined[1]


@tl.core._aggregate
class _Window:
    values: tl.tensor
    SHIFT: tl.constexpr

    @triton.constexpr_function
    def __init__(self, values, SHIFT):
        self.values = values
        self.SHIFT = tl.constexpr(SHIFT)

    @triton.jit
    def shifted(self, more):
        return self.values + self.SHIFT + more


@gives(0, -10, -3, 2, since=(3, 6))
def aggregate_with_a_method(x, n):
    return _Window(x, 4).shifted(n)


# Arithmetic


@gives(0, 0, 0, 0)
def booleans_wrap_when_added(x, n):
    return (x > 0) + (x > 0)


@gives(1, 1, 0, 1)
def booleans_wrap_when_subtracted(x, n):
    return (x > 0) - (x < 0)


@gives(252, 6, 255, 250)
def unsigned_inversion(x, n):
    return ~x.to(tl.uint8)


@gives(-1)
def constant_keeps_its_low_bits(x, n):
    return tl.full([], 0xFFFFFFFF, tl.int32)


@gives(0, 3, 0, 0)
def high_half_of_a_product_is_unsigned(x, n):
    return tl.umulhi(x, tl.full([4], 4, tl.int32))


@gives(1, 2**32 - 4, 0, 2)
def signed_shift_by_an_unsigned_count(x, n):
    return (x >> tl.full([4], 1, tl.uint32)).to(tl.int64)


@gives(3, -7, 0, 5)
def maths_as_a_method(x, n):
    return (x + 0.5).floor()


@gives(9, 49, 0, 25)
def libdevice_with_a_constant(x, n):
    return libdevice.pow(x.to(tl.float32), 2.0)


@gives(48, since=(3, 6))
def product_in_three_bf16_parts(x, n):
    ones = tl.full([16, 16], 1, tl.float32)
    return tl.max(tl.dot(ones, ones * 3, input_precision="bf16x3"))


@gives(0)
def equal_rows_have_equal_products(x, n):
    rows = tl.zeros([128, 1], tl.float32) + 1 / (tl.arange(0, 256)[None, :] + 3.0)
    columns = 1 / (tl.arange(0, 256)[:, None] * 7 + tl.arange(0, 16)[None, :] - 900.5)
    product = tl.dot(rows, columns, input_precision="ieee")
    return tl.max(tl.max(product, 0) - tl.min(product, 0))


# Reductions and scans


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def _compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@gives(3, 5)
def reduction_that_branches_along_the_last_axis(x, n):
    return tl.reduce(x.reshape(2, 2), -1, _larger)


@gives(1)
def reduction_as_a_method(x, n):
    return x.to(tl.bfloat16).reduce(None, _add, keep_dims=True)


@gives(3 ^ -7, 5)
def xor_along_the_last_axis(x, n):
    return tl.xor_sum(x.reshape(2, 2), -1)


@gives(3, -1, -2, 1)
def scan_of_pairs_keeps_their_order(x, n):
    return tl.associative_scan((tl.full([4], 2, tl.int32), x), 0, _compose)[1]


@gives(-4, -7, 5, 5)
def reversed_scan_along_the_last_axis(x, n):
    return x.reshape(2, 2).associative_scan(-1, _add, reverse=True)


@gives(3, -4, -4, 1)
def running_sum(x, n):
    return x.to(tl.float16).cumsum(0)


@gives(NAN)
def largest_of_nothing_but_nan(x, n):
    return tl.max(x * float("nan"), 0, return_indices=True)[0]


@gives(1, 0)
def place_of_the_smallest(x, n):
    return tl.argmin(x.reshape(2, 2), 1)


@gives(5, 3, 0, -7)
def sorting(x, n):
    return tl.sort(x.to(tl.bfloat16), descending=True)


@gives(1, 0, 0, 1)
def histogram_ignores_what_is_past_its_bins(x, n):
    return tl.histogram(tl.where(x == 5, 4, x), 4, mask=x >= 0)


@gives(1, 0, 0, 1)
def histogram_reads_only_low_bits_on_amd(x, n):
    return tl.histogram(x - 64, 4)


@gives(3, 0, 0, 5)
def elementwise_function_that_branches(x, n):
    return tl.map_elementwise(_larger, x, x * 0)


# Launches


@triton.jit
def _doubled(out, narrow, wide: tl.int64):
    _store(out, narrow * 2)
    _store(out + 1, wide * 2)


@launch_gives(WRAPPED, 2**31)
def annotated_argument(out):
    _doubled[(1,)](out, 1 << 30, 1 << 30)


@triton.jit(do_not_specialize=["kept"])
def _minus_eight_halved(out, one, kept):
    _store(out, (one - 8) // 2)
    _store(out + 1, (kept - 8) // 2)


@launch_gives(-4, -3)
def argument_of_one_is_a_constant(out):
    _minus_eight_halved[(1,)](out, 1, 1)


@triton.jit
def _from_tuples(out, pair, SHAPE: tl.constexpr):
    _store(out, tl.full(SHAPE, pair.second[0] // pair.second[1] + tl.load(pair.first), tl.int32))


@launch_gives(7, 7)
def tuples_as_arguments(out):
    _from_tuples[(1,)](out, Pair(torch.tensor([10]), (-7, 2)), (2,))


@triton.jit
def _through_descriptors(out, source, sums):
    total = tl.make_tensor_descriptor(sums, [1, 4], [4, 1], [1, 4])
    total.atomic_add([0, 0], tl.full([1, 4], 2, tl.float32))
    _store(out, source.load([0, 0]) + tl.load(sums))


@launch_gives(*[4] * 7, NAN)
def descriptors(out):
    source = TensorDescriptor(torch.ones(1, 8, dtype=torch.bfloat16), [1, 7], [8, 1], [1, 8], padding="nan")
    _through_descriptors[(1,)](out, source, torch.ones(4))


@triton.jit
def _through_a_block_pointer(out, source):
    block = tl.make_block_ptr(source, (3,), (1,), (0,), (2,), (0,))
    _store(out, tl.load(tl.advance(block, (2,)), boundary_check=(0,), padding_option="zero"))


@launch_gives(2, 0)
def block_pointer(out):
    _through_a_block_pointer[(1,)](out, torch.arange(3.0))


def _generated(body):
    """As libraries specialise a kernel: from the function of another, with new source."""
    assert isinstance(_doubled, triton.JITFunction)
    kernel = triton.JITFunction(_doubled.fn)
    kernel._unsafe_update_src("\n    ".join([_doubled.src.splitlines()[0], *body]))
    return kernel


@launch_gives(12)
def generated_kernel(out):
    _generated(["_store(out, narrow * wide)"])[(1,)](out, 3, 4)


# Operators, between each kind of operand and each other


def _truncated(a, b):
    return int(a / b)


def _add_operator(symbol, of_constants, of_tensors=None, left=-7):
    """Constants follow Python's rules, and tensors follow C's."""
    kinds = [(f"({left})", "2"), ("LEFT", "RIGHT"), ("left", "right"), ("left[None]", "right[None]")]
    pairs = [(a, b) for a in range(len(kinds)) for b in range(len(kinds))]
    body = [f"LEFT: tl.constexpr = {left}", "RIGHT: tl.constexpr = 2", "left = LEFT", "right = RIGHT"]
    body += [f"_store(out + {place}, {kinds[a][0]} {symbol} {kinds[b][1]})" for place, (a, b) in enumerate(pairs)]
    expected = [(of_tensors if of_tensors and max(pair) >= 2 else of_constants)(left, 2) for pair in pairs]
    EXAMPLES[f"{type(left).__name__} {symbol}"] = lambda out: _generated(body)[(1,)](out, 0, 0), expected


for _left in (-7, -7.5):
    for _symbol, _name in {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "<": "lt", ">=": "ge"}.items():
        _add_operator(_symbol, getattr(operator, _name), left=_left)
    _add_operator("%", operator.mod, math.fmod, left=_left)
for _symbol, _name in {"&": "and_", "|": "or_", "^": "xor", "<<": "lshift", ">>": "rshift", "!=": "ne"}.items():
    _add_operator(_symbol, getattr(operator, _name))
_add_operator("//", operator.floordiv, _truncated)


def _outcome(launch, expected):
    out = torch.full((len(expected),), 777, dtype=torch.float64)
    try:
        launch(out)
    except Exception as error:
        return {"actual": repr(error), "expected": expected}
    return {"actual": out.tolist(), "expected": expected}


def _rejection(launch, expected):
    try:
        launch(torch.empty(len(expected), dtype=torch.float64))
    except Exception as error:
        return f"{error!r} from {error.__cause__!r}"
    return None


def _compile_only_to_ttir():
    """The later stages take far longer, and the language's rules end here."""
    from triton._C.libtriton import ir

    from moeverify.hooks.absent_gpu import pose_as

    def front_end(source, target, options):
        backend, context = triton.compiler.make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        source.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)

    pose_as(architecture("gfx950"))
    triton.compiler.compile = front_end


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "compile":
        _compile_only_to_ttir()
    report = _rejection if sys.argv[1] == "compile" else _outcome
    print(json.dumps({name: report(*example) for name, example in EXAMPLES.items()}))
