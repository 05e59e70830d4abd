import gc
import os
import random

import numpy as np
import pytest
import torch

os.environ["HF2MLIR_COMPILE_CACHE"] = ""  # tests leave the user's cache alone


def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


_seed()  # for the tensors that test modules make when they are imported


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same values whichever tests ran before it."""
    _seed()


def pytest_collection_finish():
    # Tracing makes many small objects, and each full collection would walk all of torch and transformers.
    gc.freeze()
    gc.set_threshold(50_000)
