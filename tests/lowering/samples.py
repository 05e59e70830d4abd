"""PyTorch's OpInfo samples, as cases."""

import functools
import random
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tests.lowering import table
from tests.lowering.harness import Case

# The most samples of each type that the whole test takes from one OpInfo. Some have over a thousand.
WHOLE = {torch.float32: 32, torch.int64: 12, torch.bool: 6, torch.int32: 2, torch.uint8: 2, torch.int8: 2}
WHOLE |= {torch.float16: 2}


@functools.cache
def _op_infos():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return {info.full_name: info for info in op_db}


def _written_here(name, dtype):
    """Calls of the ops that have no OpInfo."""
    make = functools.partial(torch.testing.make_tensor, dtype=dtype, device="cpu")
    if name == "copy_":
        shapes = [((), ()), ((2, 3), (3,)), ((2, 3), (2, 1)), ((4,), ())]
        return [(torch.Tensor.copy_, (torch.zeros(to), make(source)), {}) for to, source in shapes]
    geometry = [((2, 12, 12), ((4, 5), 2)), ((8, 21), ((5, 7), 2, (1, 2), 1, (2, 1)))]
    return [(torch.nn.functional.fold, (make(shape), *rest), {}) for shape, rest in geometry if dtype.is_floating_point]


def _calls(name, dtype):
    if name not in _op_infos():
        return _written_here(name, dtype)
    info, (left_out, _) = _op_infos()[name], table.SAMPLES_LEFT_OUT.get(name, (lambda sample: False, ""))
    if not info.supports_dtype(dtype, "cpu"):
        return []
    # Its own wrapper seeds a generator, which cannot be traced.
    op = torch.nn.functional.scaled_dot_product_attention if "attention" in name else info.op
    return [(op, (s.input, *s.args), s.kwargs) for s in info.sample_inputs("cpu", dtype) if not left_out(s)]


def _as_output(y):
    """A program gives no complex tensor, and on TOSA no empty one, so these are used as a model would use them."""
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return y if y.numel() else torch.cat([y.flatten(), torch.tensor(y.shape).to(y.dtype)])


def _case(name, dtype, number, op, args, kwargs):
    leaves, structure = tree_flatten((args, kwargs))
    slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        filled = list(leaves)
        for slot, tensor in zip(slots, tensors, strict=True):
            # TOSA has no empty inputs, so an empty operand is cut from a larger one, as it would be in a model.
            shape = leaves[slot].shape
            filled[slot] = tensor[tuple(map(slice, shape))] if 0 in shape else tensor
        positional, keywords = tree_unflatten(filled, structure)
        result = op(*positional, **keywords)
        if name in table.TIES_UNDEFINED and dtype != torch.float32 and isinstance(result, tuple):
            result = result[0]
        result = tuple(result) if isinstance(result, tuple) else result
        return tree_map_only(torch.Tensor, _as_output, result)

    inputs = [leaves[slot].detach() for slot in slots]
    inputs = [
        x.clone(memory_format=torch.contiguous_format) if x.numel() else x.new_zeros([n or 1 for n in x.shape])
        for x in inputs
    ]
    shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
    case = Case(f"{name} #{number} {shown}".replace("torch.", ""), function, tuple(inputs))
    case.dtype = dtype
    return case


def cases_of(name, limits):
    cases = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype, limit in limits.items():
            torch.manual_seed(0)
            calls = list(enumerate(_calls(name, dtype)))
            for number, call in sorted(random.Random(0).sample(calls, min(limit, len(calls))), key=lambda c: c[0]):
                cases.append(_case(name, dtype, number, *call))
    return cases
