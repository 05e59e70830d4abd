"""Lets torchvision import where its compiled operators do not load, as with PyPI's build beside a CPU build of torch.

timm needs torchvision, but none of those operators. torchvision fails as it registers shape functions for two of them,
and transformers, which imports it whenever it is installed, then fails too. Declaring the two is enough.

Importing this module mends the present process. Running it mends every process of the environment.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

_OPERATORS = ("nms", "qnms")
_INSTALLED_NAME = "_hf2mlir_torchvision_ops"


class _Declarer:
    """An import hook that finds nothing. It acts once torchvision has tried its library, and before it registers."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "torchvision._meta_registrations":
            torch = sys.modules["torch"]
            for operator in _OPERATORS:
                if not hasattr(torch.ops.torchvision, operator):
                    schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                    torch.library.define(f"torchvision::{operator}", schema)


if __name__ == "__main__":
    packages = Path(sysconfig.get_path("purelib"))
    shutil.copyfile(__file__, packages / f"{_INSTALLED_NAME}.py")
    (packages / f"{_INSTALLED_NAME}.pth").write_text(f"import {_INSTALLED_NAME}\n")
else:
    sys.meta_path.insert(0, _Declarer)
