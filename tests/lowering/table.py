"""Which of PyTorch's OpInfo entries prove each op, and what is left out or refused, with reasons."""

import torch


def _names(text):
    return text.split()


# Core ATen ops whose OpInfo has the op's own name.
_SAME_NAME = _names("""
    abs acos acosh add addmm alias amax amin any arange argmax argmin as_strided asin asinh atan atan2 atanh
    bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil clamp clone constant_pad_nd cos cosh cumsum diagonal
    eq erf exp expand expm1 fill flip floor fmod full full_like gather ge grid_sampler_2d gt index_put index_select
    isinf isnan le log log10 log1p log2 logical_and logical_not logical_or logical_xor lt masked_scatter maximum mean
    minimum mm mul native_layer_norm ne neg permute pow prod reciprocal remainder repeat round rsqrt scalar_tensor
    scatter scatter_add select select_scatter sigmoid sign sin sinh slice slice_scatter sort split_with_sizes sqrt
    squeeze sub sum tan tanh topk trunc unsqueeze var view where _native_batch_norm_legit
""")
_FUNCTIONAL = _names("""
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d elu embedding gelu hardtanh leaky_relu relu
""")
_CONVOLUTIONS = [f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]

CORE = {name: [name] for name in _SAME_NAME} | {name: [f"nn.functional.{name}"] for name in _FUNCTIONAL}
CORE |= {
    "alias": ["alias_copy"],
    "_adaptive_avg_pool2d": ["nn.functional.adaptive_avg_pool2d"],
    "_adaptive_avg_pool3d": ["nn.functional.adaptive_avg_pool3d"],
    "_cdist_forward": ["cdist"],
    "_embedding_bag": ["nn.functional.embedding_bag"],
    "_fft_c2r": ["fft.irfft", "fft.irfft2"],
    "_fft_r2c": ["fft.rfft", "fft.rfft2"],
    "_log_softmax": ["log_softmax", "log_softmax.with_dtype"],
    "_native_batch_norm_legit_no_training": ["nn.functional.batch_norm"],
    "_pdist_forward": ["nn.functional.pdist"],
    "_softmax": ["softmax", "softmax.with_dtype"],
    "_to_copy": _names("""
    bool byte char double float half int long short
"""),
    "col2im": ["nn.functional.fold"],
    "convolution": _CONVOLUTIONS,
    "copy": ["copy_"],
    "div": ["div.no_rounding_mode", "div.trunc_rounding", "div.floor_rounding"],
    "index": ["__getitem__"],
    "max": ["max.reduction_with_dim", "max.reduction_no_dim"],
    "max_pool2d_with_indices": ["nn.functional.max_pool1d", "nn.functional.max_pool2d"],
    "max_pool3d_with_indices": ["nn.functional.max_pool3d"],
    "min": ["min.reduction_with_dim", "min.reduction_no_dim"],
    "native_group_norm": ["nn.functional.group_norm"],
    "scatter_reduce": [f"scatter_reduce.{kind}" for kind in ("sum", "prod", "mean", "amax", "amin")],
    "upsample_bilinear2d": ["nn.functional.interpolate.bilinear"],
    "upsample_nearest2d": ["nn.functional.interpolate.nearest"],
    **{f"reflection_pad{rank}d": ["nn.functional.pad.reflect"] for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": ["nn.functional.pad.replicate"] for rank in (2, 3)},
}

_GRADIENTS = _names("""
    _adaptive_avg_pool2d_backward avg_pool2d_backward convolution_backward embedding_dense_backward
    max_pool2d_with_indices_backward native_group_norm_backward native_layer_norm_backward
""")
CORE_LEFT_OUT = {
    **dict.fromkeys(_GRADIENTS, "only training needs it"),
    **dict.fromkeys(["rand", "randn"], "its noise becomes an input, which other tests cover"),
    **dict.fromkeys(["randperm", "native_dropout"], "it draws random numbers"),
    **dict.fromkeys(["empty", "empty_strided", "resize_"], "its values are undefined"),
    **dict.fromkeys(["nonzero", "_local_scalar_dense"], "it makes a size from the data, which other tests cover"),
    **dict.fromkeys(
        ["sym_is_contiguous", "sym_numel", "sym_size", "sym_storage_offset", "sym_stride"], "it gives no tensor"
    ),
}

# Ops outside Core ATen that have a rule of their own, or that models often reach through a decomposition.
OTHERS = _names("""
    addmv all angle argsort as_strided_scatter baddbmm bitwise_left_shift bitwise_right_shift bucketize chunk copysign
    cummax cummin cumprod diagonal_scatter einsum erfc exp2 fft.fft fft.ifft2 floor_divide fmax fmin histc hypot
    index_add index_copy index_fill index_reduce.mean index_reduce.amax kthvalue linalg.vector_norm logcumsumexp
    logsumexp masked_fill matmul median mode nan_to_num nanmedian
    put roll round.decimals_3 round.decimals_neg_3 rsub searchsorted
    signbit split stack std take take_along_dim tril triu unbind unfold var_mean
""") + [
    f"nn.functional.{name}"
    for name in _names("""
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d glu hardsigmoid hardswish instance_norm
    interpolate.area interpolate.bicubic interpolate.linear interpolate.nearest-exact interpolate.trilinear layer_norm
    linear logsigmoid mish normalize pad.circular pad.replicate_negative pixel_shuffle prelu rms_norm
    scaled_dot_product_attention silu softplus unfold
""")
]

# Samples that say nothing of inference: {OpInfo: (which, why)}.
SAMPLES_LEFT_OUT = {
    "nn.functional.embedding": (lambda s: s.kwargs.get("max_norm") is not None, "it rewrites the table"),
    "nn.functional.embedding_bag": (lambda s: s.kwargs.get("max_norm") is not None, "it rewrites the table"),
    "nn.functional.scaled_dot_product_attention": (lambda s: s.kwargs.get("dropout_p"), "it draws random numbers"),
}
# PyTorch does not say which of several equal elements these pick, so for types with many ties only values count.
TIES_UNDEFINED = ("topk", "kthvalue", "median", "nanmedian", "mode")

# Strict expected failures: one that no longer happens fails the test too.
# {OpInfo: the reason that some samples are refused for, as a pattern}
REFUSALS = {
    "__getitem__": "size depends on",
    "nn.functional.interpolate.bilinear": "PyTorch interpolates integers",
    "nn.functional.interpolate.bicubic": "PyTorch interpolates integers",
}
# {(OpInfo, type): why the values differ}
DIFFERENCES = {("grid_sampler_2d", torch.float16): "PyTorch rounds the coordinates to 16 bits, and a program does not"}

CORE_ENTRIES = sorted({name for names in CORE.values() for name in names})
