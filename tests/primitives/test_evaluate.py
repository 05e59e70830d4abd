"""The reference meanings of the primitives, against PyTorch's own ops."""

import pytest
import torch
import torch.nn.functional as F

from compiler.primitives.builder import Builder
from compiler.primitives.evaluate import REFERENCE, evaluate
from compiler.primitives.primitive import Primitive


def computed(make, *tensors):
    b = Builder()
    return evaluate(make(b, *(b.input(str(at), x.shape, x.dtype) for at, x in enumerate(tensors))), *tensors)


def test_every_primitive_that_computes_one_tensor_has_a_meaning():
    given_by_the_caller, of_a_loop = {Primitive.INPUT, Primitive.SIZE}, {Primitive.WHILE, Primitive.RESULT}
    assert set(Primitive) - set(REFERENCE) == given_by_the_caller | of_a_loop


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_convolution(groups, dtype):
    torch.manual_seed(0)
    x, weight, bias = (torch.randint(-99, 99, shape) for shape in ((2, 7, 9, 4), (8, 3, 2, 4 // groups), (8,)))
    zero, total = (0, dtype) if dtype.is_floating_point else (5, torch.int32)
    geometry = (2, 1), [(1, 1), (2, 2)], (1, 2), groups, zero
    actual = computed(lambda b, *operands: b.conv(*operands, *geometry), x.to(dtype), weight.to(dtype), bias.to(total))
    image, kernel = (part.permute(0, 3, 1, 2).float() for part in (x - zero, weight))
    expected = F.conv2d(image, kernel, bias.float(), (2, 1), (1, 2), (1, 2), groups)
    assert torch.equal(actual.float(), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("combine", ["max", "mean"])
def test_padding_takes_no_part_in_a_pool(combine):
    x = torch.randn(2, 7, 9, 3, generator=torch.Generator().manual_seed(0)) - 3
    actual, image = computed(lambda b, v: b.pool(combine, v, (3, 3), (2, 2), [(1, 1)] * 2), x), x.permute(0, 3, 1, 2)
    expected = F.max_pool2d(image, 3, 2, 1) if combine == "max" else F.avg_pool2d(image, 3, 2, 1, False, False)
    torch.testing.assert_close(actual, expected.permute(0, 2, 3, 1))
