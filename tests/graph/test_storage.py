import torch
from torch import nn

from compiler import conversion
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run, run_each
from compiler.spec.variant import Variant
from compiler.verify.exported import Exported


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300, 64))

    def forward(self, ids):
        rows = nn.functional.gelu(self.weight[ids], approximate="tanh").to(torch.float64).float()
        return (rows @ self.weight.t()).clamp(max=torch.inf).reshape(ids.shape[0] * ids.shape[1], -1)


def test_an_export_survives_the_disk_with_its_ties_and_symbols(tmp_path):
    subject = subject_from_module(Tied(), torch.tensor([[1, 2], [3, 4]]), None, Variant.of(batch_size="dynamic"))
    conversion.export(subject, None).save(tmp_path)
    assert (tmp_path / "constants.safetensors").stat().st_size < 1.1 * 300 * 64 * 4

    loaded = Exported.load(tmp_path)
    assert len({len(sample.inputs["ids"]) for sample in loaded.samples["main"]}) > 1
    for sample in loaded.samples["main"]:
        torch.testing.assert_close(run(loaded.graphs["main"], list(sample.inputs.values())), sample.expected)
    calls = [list(sample.inputs.values()) for sample in loaded.samples["main"]]
    expected = [sample.expected for sample in loaded.samples["main"]]
    torch.testing.assert_close(list(run_each(loaded.graphs["main"], calls)), expected)
