"""What an embedded engineer gets: a program within the board's SRAM, a file that describes itself, and a C header."""

import re
import subprocess

import numpy as np
import pytest
import torch
from ethosu.vela.tflite.Model import Model
from torch import nn

import compiler
from tests.lowering.integer.support import convert

U55 = "ethos-u55-128"
NUMPY_TYPES = {2: "int32", 6: "bool", 7: "int16", 9: "int8"}


class Camera(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(4, 3)
        self.stem, self.wide, self.last = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 64, 3, 1, 1), nn.Conv2d(64, 8, 3, 2)

    def forward(self, image, unused, extra):
        scores = self.last(self.wide(self.stem(image).relu()).relu()).mean((2, 3))
        return {"side */": self.side(extra.reshape(-1, 4)).reshape(2, 9), "a.b": scores, "a_b": extra}


def converted(folder, **npu):
    torch.manual_seed(0)
    calls = [(torch.randn(1, 3, 48, 48), torch.randn(3), torch.randn(2, 12)) for _ in range(2)]
    return convert(Camera().eval(), calls, folder, npu={"device": U55, **npu}, name="3d-camera")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("camera"))


def test_the_file_has_the_manifests_signature(bundle):
    (program,) = bundle.spec.programs
    graph = Model.GetRootAs((bundle.path / program.npu.file).read_bytes()).Subgraphs(0)
    indices = [*graph.InputsAsNumpy(), *graph.OutputsAsNumpy()]
    for spec, tensor in zip([*program.inputs, *program.outputs], map(graph.Tensors, indices), strict=True):
        assert (tensor.Name().decode(), NUMPY_TYPES[tensor.Type()]) == (spec.name, spec.dtype)
        assert tensor.ShapeAsNumpy().tolist() == spec.shape
        assert (tensor.Quantization().Scale(0), tensor.Quantization().ZeroPoint(0)) == (
            np.float32(spec.scale),
            spec.zero_point,
        )


def test_the_estimates_say_what_they_assume_and_where_the_cycles_go(bundle):
    npu = bundle.spec.programs[0].npu
    assert (npu.clock_mhz, npu.weights_memory) == (500, "flash")
    assert npu.milliseconds == pytest.approx(npu.cycles / 500e3, rel=1e-3)
    assert npu.costliest[0].module == "wide"


def test_the_header_compiles_and_holds_the_first_sample(bundle, tmp_path):
    (program,) = bundle.spec.programs
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "{program.npu.header}"
        #define P(name) MODEL_3D_CAMERA_MAIN_##name
        int main(void) {{
            int shape[P(IN_IMAGE_RANK)] = P(IN_IMAGE_SHAPE);
            printf("%d %d %d %.9g", P(ARENA_BYTES), shape[3], P(IN_IMAGE_ZERO_POINT), P(IN_IMAGE_SCALE));
            for (int i = 0; i < P(OUT_A_B_1_ELEMENTS); i++) printf(" %d", model_3d_camera_main_out_a_b_1_test[i]);
            for (int i = 0; i < P(IN_IMAGE_ELEMENTS); i++) printf(" %d", model_3d_camera_main_in_image_test[i]);
            return 0;
        }}
    """)
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["cc", *strict, "-I", bundle.path, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout.split()
    image, sample = program.inputs[0], bundle.path / program.samples[0]
    values = [np.load(sample / f"{spec.name}.npy").ravel() for spec in (program.outputs[1], image)]
    expected = [program.npu.sram_bytes, 3, image.zero_point, image.scale, *np.concatenate(values)]
    assert list(map(float, printed)) == pytest.approx(expected)
    assert re.search(
        r"memory with \w+_IN_EXTRA\. \*/\n#define \w+_OUT_A_B_2_", (bundle.path / program.npu.header).read_text()
    )


def test_a_program_fits_its_budget_or_the_error_gives_one_that_it_fits(bundle, tmp_path):
    with pytest.raises(compiler.UnsupportedError, match=r"(?s)fit in 8 KiB.*a result of wide.*npu.sram_kib") as error:
        converted(tmp_path, sram_kib=8)
    least = int(re.search(r"fits in is (\d+) KiB", str(error.value))[1])
    npu = converted(tmp_path, sram_kib=least).spec.programs[0].npu
    assert npu.sram_bytes <= least * 1024 < bundle.spec.programs[0].npu.sram_bytes


def test_a_budget_needs_a_device(tmp_path):
    with pytest.raises(compiler.InputError, match="add the `device`"):
        convert(nn.ReLU(), [(torch.ones(2),)], tmp_path, npu={"sram_kib": 256})
