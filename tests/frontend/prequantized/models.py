"""Tiny models in each of the ways that they arrive quantized."""

import warnings

import torch
from torch import nn
from torch.ao import quantization as eager

from tests.support import disturbed, op_counts

PRODUCTS = ("tosa.matmul", "tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d")
PRODUCTS += ("stablehlo.dot_general", "stablehlo.convolution")


def products(bundle, element):
    counts = op_counts(bundle)
    return sum(counts[op, element] for op in PRODUCTS)


class Stubbed(nn.Module):
    """`function(self, *inputs)` between the stubs of eager static quantization."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.out = function, eager.DeQuantStub()
        self.stubs = nn.ModuleList([eager.QuantStub(), eager.QuantStub()])
        self.ops = nn.quantized.FloatFunctional()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.out(self.function(self, *(stub(x) for stub, x in zip(self.stubs, inputs, strict=False))))


def statically_quantized(model, args, fuse=(), qconfig=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = disturbed(model)
        model = eager.fuse_modules(model, list(fuse)) if fuse else model
        model.qconfig = qconfig or eager.get_default_qconfig("x86").__class__(
            eager.MinMaxObserver.with_args(reduce_range=True), eager.default_per_channel_weight_observer
        )
        eager.prepare(model, inplace=True)(*args)
        return eager.convert(model)


def mnist_net():
    torch.manual_seed(0)
    layers = [eager.QuantStub(), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 32), nn.ReLU(), nn.Linear(32, 10), eager.DeQuantStub()]
    fuse = [["1", "2"], ["4", "5"], ["8", "9"]]
    return statically_quantized(nn.Sequential(*layers), (torch.rand(32, 1, 28, 28),), fuse)


class TensorQuantizer(nn.Module):
    """Behaves as the class of this name in TensorRT's toolkit does."""

    def __init__(self, amax, narrow_range=True, unsigned=False, disabled=False):
        super().__init__()
        self.register_buffer("_amax", amax)
        self.num_bits, self.narrow_range, self.unsigned, self.disabled = 8, narrow_range, unsigned, disabled

    @property
    def amax(self):
        return self._amax

    def forward(self, x):
        if self.disabled:
            return x
        if self.amax.min() <= 0:  # the toolkit branches on values too, which torch.export refuses
            raise ValueError("amax must be positive")
        high = 255 if self.unsigned else 127
        low = 0 if self.unsigned else -high if self.narrow_range else -high - 1
        return (x * (high / self.amax)).round().clamp(low, high) / (high / self.amax)


class QuantLinear(nn.Linear):
    def __init__(self, inputs, outputs, **flags):
        super().__init__(inputs, outputs)
        self.input_quantizer = TensorQuantizer(torch.tensor(2.0), **flags)
        self.weight_quantizer = TensorQuantizer(self.weight.detach().abs().amax(1, keepdim=True))

    def forward(self, x):
        return nn.functional.linear(self.input_quantizer(x), self.weight_quantizer(self.weight), self.bias)


def tiny_bert():
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = disturbed(BertModel(BertConfig(vocab_size=99, max_position_embeddings=32, **sizes)), 0.1)
    return model, (torch.randint(0, 99, (1, 16)), (torch.arange(16) < 12).long()[None])


def pt2e(model, args, fold=True, **config):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
        prepared = prepare_pt2e(torch.export.export(disturbed(model), args).module(), quantizer)
        prepared(*args)
        return convert_pt2e(prepared, fold_quantize=fold)
