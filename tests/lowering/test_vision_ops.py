"""torchvision's compiled ops, against its own kernels where they load, and otherwise against their definitions."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import compiler
from compiler.graph.vision_ops import VISION_OPS
from tests.lowering import vision_kernels
from tests.support import TARGETS, Function, run_by_position

if not pytest.importorskip("torchvision").extension._has_ops():
    vision_kernels.stand_in()
ops = torch.ops.torchvision


def boxes(count, size=10.0):
    corners = torch.rand(count, 2) * size
    return torch.cat([corners, corners + torch.rand(count, 2) * size + 0.1], 1)


def maps_and_rois(count=12):
    """Among the rois are tiny ones, and ones that reach far outside."""
    reach = torch.tensor([0.02, 1, 1, 6]).repeat(count // 4)[:, None]
    corners = torch.rand(count, 2) * 30 - 8
    rois = [torch.randint(2, (count, 1)), corners, corners + (torch.rand(count, 2) + 0.01) * 16 * reach]
    return torch.randn(2, 21, 9, 11), torch.cat(rois, 1)


def deformed():
    return (
        torch.randn(2, 4, 6, 7),
        torch.randn(6, 2, 3, 2),
        torch.randn(2, 24, 3, 5) * 2,
        torch.rand(2, 12, 3, 5),
        torch.randn(6),
    )


def rotated():
    first = torch.rand(5, 5) * torch.tensor([4, 4, 5, 5, 360]) + 0.2
    return first, torch.cat([first[:1], first[1:2] + torch.tensor([0, 0, 0, 0, 90]), first.flip(0) * 0.9])


# Each op with its tensors and its other arguments.
CASES = {
    "nms": ("nms", lambda: (boxes(30), torch.randint(9, (30,)).float()), (0.3,)),
    "roi_align": ("roi_align", maps_and_rois, (0.5, 7, 3, 2, False)),
    "centred roi_align": ("roi_align", maps_and_rois, (0.5, 7, 3, 1, True)),
    "adaptive roi_align": ("roi_align", maps_and_rois, (0.5, 2, 3, -1, False)),
    "centred adaptive roi_align": ("roi_align", maps_and_rois, (0.5, 7, 3, 0, True)),
    "ps_roi_align": ("ps_roi_align", maps_and_rois, (0.5, 7, 3, 2)),
    "adaptive ps_roi_align": ("ps_roi_align", maps_and_rois, (0.5, 7, 3, -1)),
    "roi_pool": ("roi_pool", maps_and_rois, (0.5, 7, 3)),
    "ps_roi_pool": ("ps_roi_pool", maps_and_rois, (0.5, 7, 3)),
    "deform_conv2d": ("deform_conv2d", deformed, (2, 1, 1, 0, 1, 2, 2, 2, True)),
    "unmasked deform_conv2d": ("deform_conv2d", deformed, (2, 1, 1, 0, 1, 2, 2, 2, False)),
    "box_iou_rotated": ("box_iou_rotated", rotated, ()),
}


def first_result(function, settings):
    return lambda *tensors: tree_leaves(function(*tensors, *settings))[0]


def assert_converts(function, inputs, target, folder, **keys):
    bundle = compiler.convert(Function(function), inputs(), target=target, out_dir=folder / "b", verify=False, **keys)
    for args in (inputs(), inputs()):
        outputs = bundle.run(**{f"args_{place}": x for place, x in enumerate(args)})
        for place, expected in enumerate(tree_leaves(function(*args))):
            np.testing.assert_allclose(outputs[f"output_{place}"], expected, atol=1e-4, rtol=1e-4)
    return bundle


@pytest.mark.parametrize("case", [case for case in CASES if case != "nms"])
def test_the_plain_form_is_the_op(case):
    name, inputs, settings = CASES[case]
    for args in (inputs(), inputs()):
        expected, actual = (
            first_result(f, settings)(*args) for f in (getattr(ops, name), VISION_OPS[f"torchvision::{name}"])
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_each_op_converts(target, tmp_path):
    cases = [CASES[case] for case in CASES if not case.startswith(("centred", "unmasked"))]
    counts = np.cumsum([0, *(len(inputs()) for _, inputs, _ in cases)])

    def every_op(*tensors):
        parts = zip(cases, counts, counts[1:], strict=False)
        return [first_result(getattr(ops, name), settings)(*tensors[a:b]) for (name, _, settings), a, b in parts]

    assert_converts(every_op, lambda: sum((inputs() for _, inputs, _ in cases), ()), target, tmp_path, size_bound=30)


@pytest.mark.slow
def test_a_detector_whose_boxes_depend_on_the_data(tmp_path):
    def detect(x, found, scores):
        found, scores = found[scores > 0.3], scores[scores > 0.3]
        rois = torch.nn.functional.pad(found[ops.nms(found, scores, 0.3)], (1, 0))
        return [ops.roi_align(x, rois, 0.5, 2, 2, ratio, False) for ratio in (2, -1)], ops.roi_pool(x, rois, 0.5, 2, 2)[
            0
        ]

    bundle = assert_converts(
        detect, lambda: (torch.randn(1, 2, 9, 9), boxes(12), torch.rand(12)), "stablehlo", tmp_path, size_bound=12
    )
    assert run_by_position(bundle, (torch.randn(1, 2, 9, 9), boxes(12), torch.zeros(12)))[0].shape == (0, 2, 2, 2)


def test_the_result_for_gradients_is_refused(tmp_path):
    with pytest.raises(compiler.UnsupportedError, match="only for its gradient"):
        assert_converts(lambda x, rois: ops.roi_pool(x, rois, 1.0, 2, 2), maps_and_rois, "tosa", tmp_path)
