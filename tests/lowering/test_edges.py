"""Values and sizes that OpInfo's samples do not reach. Each test is one program on each target."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.harness import Case, assert_all_pass

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, INF, -INF, NAN])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exact(name, function, *inputs):
    return Case(name, function, inputs, relative=0, of_largest=0)


def close(name, function, *inputs):
    return Case(name, function, inputs)


def test_functions_keep_their_relative_accuracy_at_every_magnitude():
    sizes = torch.cat([torch.logspace(-12, 12, 97), torch.linspace(0.01, 9, 300), 1 - torch.logspace(-7, -1, 20)])
    x = torch.cat([sizes, -sizes, 2 - sizes[-20:], torch.tensor([88.5, -88.5]), SPECIAL])
    names = "acos acosh asin asinh atan atanh cosh erf exp2 expm1 log log10 log1p log2 rsqrt sinh sqrt"
    cases = [Case(name, getattr(torch, name), (x,), relative=1e-5, of_largest=0) for name in names.split()]
    cases += [Case(f.__name__, f, (x[x.abs() < 9],), relative=1e-5, of_largest=0) for f in (torch.tan, torch.erfc)]
    assert_all_pass(cases)


def test_infinities_zeros_and_nan_in_pairs():
    x, y = SPECIAL[:, None], SPECIAL[None]
    names = "add atan2 copysign div eq floor_divide fmax fmin fmod ge hypot maximum minimum mul ne pow remainder"
    cases = [close(name, getattr(torch, name), x, y) for name in names.split()]
    unary = (torch.relu, torch.sign, torch.trunc, torch.round, torch.sigmoid, torch.Tensor.bool, torch.nan_to_num)
    cases += [close(f.__name__, f, SPECIAL) for f in (*unary, F.hardtanh, F.elu, F.leaky_relu)]
    along = (torch.max, torch.min, torch.cummax, torch.sort, torch.median, torch.argmax, torch.argmin)
    rows = torch.stack(
        [
            SPECIAL,
            SPECIAL.nan_to_num(7, INF, -INF),
            SPECIAL.flip(0),
            SPECIAL.clamp(max=-INF).nan_to_num(-INF, INF, -INF),
        ]
    )
    cases += [
        exact(f.__name__, lambda x, f=f: tuple(f(x, 1)) if "arg" not in f.__name__ else f(x, 1), rows) for f in along
    ]
    pools = (lambda x: F.max_pool1d(x, 3, 2, 1), lambda x: F.max_pool1d(x, 2, return_indices=True))
    assert_all_pass(cases + [exact("max_pool", pool, rows[None]) for pool in pools])


def test_a_window_far_larger_than_its_input_costs_no_more_than_the_input():
    pools = (
        lambda x: F.avg_pool2d(x, 50000, ceil_mode=True),
        lambda x: F.avg_pool2d(x, (50000, 3), padding=1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 50000, padding=2, ceil_mode=True, count_include_pad=False),
        lambda x: F.max_pool2d(x, 50000, ceil_mode=True),
        lambda x: F.max_pool2d(x, 900, 5000, padding=1, dilation=2, ceil_mode=True, return_indices=True),
    )
    assert_all_pass([close(f"pool {n}", pool, torch.randn(1, 3, 7, 6)) for n, pool in enumerate(pools)])


def test_division_is_exact_where_it_is_rounded():
    large, divisors = torch.randn(400) * torch.logspace(0, 30, 400), torch.randn(400) * 3
    whole = torch.arange(1.0, 401)
    cases = [exact(f.__name__, f, large, divisors) for f in (torch.fmod, torch.remainder)]
    cases += [
        exact("by a power of two", lambda x: x % 0.25, large),
        exact("by 2 pi", lambda x: x % math.tau, large),
        exact("floor_divide", torch.floor_divide, torch.randn(400) * 1e5, divisors),
        exact("tenths", lambda x, y: (x // y, x.div(y, rounding_mode="trunc")), whole, torch.tensor(0.1)),
        exact("floor", lambda x, y: ((x / y).floor(), (x / y).ceil(), (x / y).long()), whole * 3, whole),
        exact("by a constant", lambda x: ((x / 41).floor(), (x / 55).long()), whole * 41 * 55),
        exact("seen through a view", lambda x, y: (x / y)[None, 1:].floor(), whole * 3, whole),
        exact("integers", lambda x, y: (x // y, x % y), torch.arange(-20, 20)[:, None], torch.tensor([-7, -1, 3])),
    ]
    assert_all_pass(cases)


def test_shifts_and_narrow_integers_wrap_as_in_pytorch():
    x, counts = torch.tensor([[-(2**31)], [-77], [0], [5], [2**31 - 1]]), torch.tensor([0, 1, 7, 31, 32, 40, 63, 70])
    cases = [
        exact("int64 right", torch.bitwise_right_shift, x, counts),
        exact("int32", lambda x, n: (x << n, x >> n), x.int(), counts.int()),
        exact("beyond int32", lambda x: (x < 2**40, x == -(2**40), x.clamp(max=2**62)), x),
    ]
    for dtype in (torch.uint8, torch.int8, torch.int16):
        v = torch.arange(-300, 300, 7).to(dtype)
        cases += [
            exact(f"{dtype} arithmetic", lambda v: (v * v + 100, -v, ~v, v << 3, v >> 2, v // 7, v > 100, v.sum()), v),
            exact(f"{dtype} moves", lambda v: (v.flip(0), v[1::3], torch.cat([v, v]), F.pad(v, (1, 2), value=100)), v),
            exact(f"{dtype} indexed", lambda v, i: (v[i], v.index_put((i,), v[:2]), v.sort()[0]), v, counts[:2]),
            exact(f"{dtype} casts", lambda v: (v.float(), v.half(), v.bool(), v.to(torch.uint8), v.repeat(2, 1).T), v),
        ]
    assert_all_pass(cases)


def test_constants_are_written_as_they_are():
    constants = [
        torch.rand(3, 37) > 0.5,
        torch.ones(9, dtype=torch.bool),
        torch.rand(2000) > 0.5,
        torch.full((5, 3), 200, dtype=torch.uint8),
        torch.randn(40, 50).half().T,
        torch.randn(3, 1).expand(3, 600),
        SPECIAL,
    ]
    cases = [
        exact(f"{c.dtype}{list(c.shape)}", lambda p, c=c: torch.where(p, c, c.flip(-1)), torch.rand(c.shape) > 0.5)
        for c in constants
    ]
    zeros = torch.tensor([0.0, -0.0, 0.0])
    cases += [
        exact("-0.0", lambda x: (x / (zeros * 1), 1 / (x * -0.0), 1 / F.pad(x, (1, 1), value=-0.0)), torch.ones(3)),
        exact("fills", lambda x: [x.masked_fill(x > 0, fill) for fill in (NAN, -INF, torch.finfo().min)], SPECIAL),
    ]
    assert_all_pass(cases)


def test_long_axes_are_sorted_stably():
    ties = torch.randint(-20, 20, (2, 1100))
    floats = torch.where(ties.abs() < 17, ties / 2, SPECIAL[ties % 11])
    distinct = torch.randperm(6000).reshape(2, 3000).float()
    cases = [
        exact("floats", lambda x: tuple(x.sort(stable=True, descending=True)), floats),
        exact("integers", lambda x: x.T.argsort(dim=0, stable=True), ties),
        exact("few of many", lambda x: (*x.topk(5), *x.topk(2, largest=False)), distinct),
        exact("short", lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)), floats[:, :90]),
        exact("search", lambda s, x: torch.searchsorted(s, x, right=True), ties.sort()[0], ties - 1),
    ]
    assert_all_pass(cases)


def test_repeated_indices_and_masks():
    x, rows, at = torch.randn(6, 3), torch.randn(9, 3), torch.tensor([4, 0, 4, -2, 1, 0, 5, 4, 1])
    wide, many, where = torch.randn(700, 3), torch.randn(900, 3), torch.randint(0, 700, (900,))
    mask = torch.tensor([True, False, False, True, True, False])

    def assign(x, index, value):
        x[index] = value
        return x

    cases = [
        exact("the last write wins", assign, x, at, rows),
        exact("at constant indices", lambda x, rows: assign(x, at, rows), x, rows),
        exact("indices apart", lambda x, i, v: assign(x, (i, slice(None), i), v), torch.randn(6, 3, 6), at, rows),
        exact("rows under a mask", assign, x, mask, rows[:3]),
        exact("a number under a mask", lambda x: assign(x, x > 0, 7), x),
        exact("a mask on axis 1", lambda x, m, v: assign(x, (slice(None), m), v), x.T.contiguous(), mask, rows[:3]),
        exact("whole rows", lambda x, m, v: x.masked_scatter(m[:, None].expand(6, 3), v), x, mask, rows),
        close("a NaN stays in its row", lambda x, i, v: x.index_put((i,), v, True), x, at, SPECIAL[2:, None]),
        close("many sums", lambda x, i, v: x.index_add(0, i, v), wide, where, many),
        exact(
            "many maxima", lambda x, i, v: x.scatter_reduce(0, i[:, None].expand(-1, 3), v, "amax"), wide, where, many
        ),
        exact(
            "a cache", lambda c, i, v: c.index_copy(2, i, v), torch.randn(2, 2, 6, 3), at[:1], torch.randn(2, 2, 1, 3)
        ),
    ]
    assert_all_pass(cases)


def test_ranks_above_six_and_empty_tensors_inside_a_model():
    def high(x):
        return x.reshape(2, 3, 2, 1, 2, 3, 2, 2)

    functions = {
        "permute": lambda x: high(x).permute(7, 5, 3, 1, 6, 4, 2, 0),
        "broadcast": lambda x: high(x) * high(x)[:1, :, :1, :, :, :1, :, :1],
        "reduce": lambda x: high(x).sum((1, 4), keepdim=True) + high(x).argmax(5, keepdim=True),
        "moves": lambda x: F.pad(torch.cat([high(x), high(x).flip(1)], 3)[:, ::2], (1, 0, 0, 1)),
        "matmul": lambda x: (high(x) @ high(x)).softmax(1).cumsum(5),
        "sort": lambda x: high(x).sort(1)[0].index_select(5, torch.tensor([2, 0])).expand(2, 3, 2, 4, 2, 2, 2, 2),
        "empty": lambda x: torch.cat([x[:0].exp(), x]) + x[:0].sum() + x[:0].prod() + x[:0] @ x[:0],
    }
    assert_all_pass([close(name, lambda x, f=f: f(x).flatten(), torch.randn(288)) for name, f in functions.items()])


def test_resizing_in_every_mode():
    image = torch.randn(1, 2, 9, 14)
    settings = [
        {"mode": mode, **size, **more}
        for mode, more in [
            ("nearest", {}),
            ("nearest-exact", {}),
            ("bilinear", {"align_corners": True}),
            ("bilinear", {"antialias": True}),
            ("bicubic", {}),
            ("bicubic", {"antialias": True}),
        ]
        for size in ({"size": (4, 31)}, {"scale_factor": (1.05, 0.37)}, {"scale_factor": (2.1, 1.05)}, {"size": 1})
    ]
    cases = [close(str(keys), lambda x, keys=keys: F.interpolate(x, **keys), image) for keys in settings]
    long = Case("long", lambda x: F.interpolate(x, scale_factor=1.7, mode="linear"), (torch.randn(1, 1, 40000),))
    assert_all_pass(
        [*cases, long, close("wider than TOSA's pools", lambda x: F.avg_pool1d(x, 9000), torch.rand(1, 2, 9000))]
    )


def test_complex_numbers_inside_a_model():
    turns, window = torch.polar(torch.ones(5, 4), torch.randn(5, 4)), torch.hann_window(16)

    def rotate(x):
        return torch.view_as_real(torch.view_as_complex(x.reshape(2, 5, 4, 2)) * turns[None]).flatten(2)

    def arithmetic(x, y):
        z, w = torch.complex(x, y[0]), torch.fft.rfft2(y)[:, :1]
        joined = torch.cat([torch.sub(x, z / w, alpha=2), x, torch.zeros_like(z), (z / 3).exp() * y[1], 1j - z.flip(0)])
        return torch.view_as_real(joined), z.angle(), torch.fft.rfft(x - 9).angle(), z.imag

    cases = [
        close("arithmetic", arithmetic, *torch.randn(2, 3, 4)),
        close("rotary", rotate, torch.randn(2, 5, 8)),
        close("polar", lambda x: torch.view_as_real(torch.polar(x.abs(), x).T[1:] * 2j + 1), torch.randn(3, 4)),
        close("mixing", lambda x: torch.fft.fftn(x, dim=(1, 2)).real, torch.randn(2, 5, 6)),
        close("spectrogram", lambda x: x.stft(16, 4, window=window, return_complex=True).abs(), torch.randn(2, 64)),
        close(
            "filter", lambda x, k: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(k).conj(), 9), *torch.randn(2, 9)
        ),
    ]
    assert_all_pass(cases)


def test_uninitialized_memory_stays_out_of_a_program():
    case = exact("empty", lambda x: x + torch.empty(999, dtype=torch.int64), torch.arange(999))
    case.expected = [torch.arange(999)]
    assert_all_pass([case], ["tosa"])


def test_in_place_ops_change_only_what_they_change_in_pytorch():
    def through_a_view(x):
        y = x * 2
        view = y.view(-1)
        y.relu_()
        return view

    def through_a_cast_that_copies_nothing(x):
        y = x + 1
        y.type_as(x).mul_(3)
        return y

    functions = [through_a_view, through_a_cast_that_copies_nothing, lambda x: (x + 1).gt_(0.5) + 1]
    for function in functions:  # apart, because one that needs the second trace would bring it on the others
        assert_all_pass([exact(function.__name__, function, torch.randn(3, 4))], ["tosa"])


def test_a_residual_added_in_place_after_batch_norm_leaves_the_skip_alone():
    norm = torch.nn.BatchNorm2d(3).eval()
    norm.running_mean.normal_()

    def block(x):
        y = norm(x)
        y += x
        return y.relu_(), x

    assert_all_pass([close("residual", block, torch.randn(2, 3, 4, 4))], ["tosa"])


def test_a_number_may_be_chosen_by_a_constant_condition():
    sizes = torch.tensor([3, 4])

    def scale(x):
        return [x * torch.sym_ite((sizes.prod() == area).item(), 2, 3) for area in (12, 13)]

    assert_all_pass([exact("condition", scale, torch.randn(6))], ["tosa"])
