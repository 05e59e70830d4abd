"""Tiny vision-language models with their processors, and a tiny CLIP."""

import torch
import transformers

from tests import tiny

TEMPLATE = (
    "{% for message in messages %}{{ message.role }} : {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else IMAGE }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}the{% endif %}"
)
TEXT = {**tiny.DECODER, "vocab_size": 220, "max_position_embeddings": 128, "num_hidden_layers": 1}


def _tokenizer(**special):
    tokenizer = tiny.tokenizer(causal=True)
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, eos_token="[SEP]", pad_token="[PAD]", extra_special_tokens=special
    )


def _model(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = tiny.disturbed(transformers.AutoModelForImageTextToText.from_config(config), 0.5)
    model.generation_config.eos_token_id = None
    return model


def llava():
    tokenizer = _tokenizer(image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    template = TEMPLATE.replace("IMAGE", "'<image>'")
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template, **settings)
    vision = {**tiny.VIT, "model_type": "clip_vision_model", "num_hidden_layers": 2}
    text = {**TEXT, "model_type": "llama"}
    return _model("llava", vision_config=vision, text_config=text, image_token_id=tokenizer.image_token_id), processor


def idefics3():
    """Its processor cuts a picture into as many tiles as its shape needs, and adds an overview."""
    tokenizer = _tokenizer()
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    template = TEMPLATE.replace("IMAGE", "'<image>'")
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    settings = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0}
    vision, text = {**tiny.VIT, "patch_size": 4}, {**TEXT, "model_type": "llama"}
    return _model("idefics3", vision_config=vision, text_config=text, **settings), processor


def gemma3():
    """The tokens of a picture attend to each other, and one of its layers has a sliding window."""
    tokenizer = _tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    template = TEMPLATE.replace("IMAGE", "'<boi>'")
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    settings = {"image_token_id": tokenizer.image_token_id, "mm_tokens_per_image": 4}
    return _model(
        "gemma3", vision_config={**tiny.VIT, "patch_size": 4}, text_config=TEXT | layers, **settings
    ), processor


def llava_next():
    """Its tiles are put together by the picture's shape."""
    tokenizer, grids = (
        _tokenizer(image_token="<image>"),
        {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [16, 48]]},
    )
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    images, template = transformers.LlavaNextImageProcessorPil(**sizes, **grids), TEMPLATE.replace("IMAGE", "'<image>'")
    processor = transformers.LlavaNextProcessor(images, tokenizer, chat_template=template, **settings)
    vision = {**tiny.VIT, "model_type": "clip_vision_model", "num_hidden_layers": 2, "patch_size": 4}
    parts = {"vision_config": vision, "text_config": {**TEXT, "model_type": "llama", "max_position_embeddings": 256}}
    return _model("llava_next", **parts, **grids, image_token_id=tokenizer.image_token_id), processor


def _qwen(model_type, processor_class, videos_class, vision, **text):
    """A picture is a list of patches, and positions have three axes."""
    special = {f"{role}_token": f"<{role}>" for role in ("image", "video", "vision_start", "vision_end")}
    tokenizer, patches = _tokenizer(**special), {"patch_size": 4, "temporal_patch_size": 2}
    pixels = {"size": {"shortest_edge": 64, "longest_edge": 64 * 40}, "merge_size": 2, **patches}
    template = TEMPLATE.replace("IMAGE", "'<vision_start><image><vision_end>'")
    images, videos = transformers.Qwen2VLImageProcessorPil(**pixels), videos_class(**pixels)
    processor = processor_class(images, tokenizer, videos, chat_template=template)
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = TEXT | {"num_attention_heads": 2, "head_dim": 8, "rope_parameters": rotary} | text
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 8, "out_hidden_size": 16} | vision
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in special.items()}
    return _model(model_type, text_config=text, vision_config=vision | patches, **ids), processor


def qwen2_5_vl():
    """Its encoder attends within windows."""
    classes = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    return _qwen("qwen2_5_vl", *classes, {"window_size": 16, "fullatt_block_indexes": [1]})


def qwen3_vl():
    """Its encoder interpolates learned positions, and also feeds a later layer of the decoder."""
    classes = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    return _qwen(
        "qwen3_vl", *classes, {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}, num_hidden_layers=2
    )


def gemma4():
    """Its processor pads a picture's patches to a fixed count, and a picture's tokens attend to each other."""
    marks = {f"{role}_token": f"<{role}>" for role in ("boi", "eoi", "boa", "eoa")}
    tokenizer = _tokenizer(image_token="<soft>", **marks)
    patches = {"patch_size": 2, "pooling_kernel_size": 2}
    images = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **patches)
    others = transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, transformers.Gemma4VideoProcessor()
    processor = transformers.Gemma4Processor(*others, chat_template=TEMPLATE.replace("IMAGE", "'<soft>'"))
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    text = TEXT | layers | {"global_head_dim": 8, "hidden_size_per_layer_input": 0, "max_position_embeddings": 256}
    vision = {**tiny.VIT, **patches, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
    text["use_bidirectional_attention"] = "vision"
    return _model("gemma4", text_config=text, vision_config=vision, image_token_id=tokenizer.image_token_id), processor


def mistral3():
    """Its processor gives a whole picture in its own size."""
    tokenizer = _tokenizer(image_token="[IMG]", image_break_token="[IMG_BREAK]", image_end_token="[IMG_END]")
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 40}, patch_size=4)
    template = TEMPLATE.replace("IMAGE", "'[IMG]'")
    processor = transformers.PixtralProcessor(images, tokenizer, 4, spatial_merge_size=2, chat_template=template)
    vision = {**tiny.VIT, "model_type": "pixtral", "patch_size": 4, "head_dim": 8, "image_size": 40}
    parts = {"vision_config": vision, "text_config": {**TEXT, "model_type": "mistral"}}
    return _model("mistral3", **parts, image_token_id=tokenizer.image_token_id), processor


def paddleocr_vl():
    """Its encoder reads the picture's grid in Python, and positions have three axes."""
    special = {f"{role}_token": f"<{role}>" for role in ("image", "video", "vision_start", "vision_end")}
    tokenizer, size = _tokenizer(**special), {"shortest_edge": 64, "longest_edge": 64 * 40}
    images = transformers.PaddleOCRVLImageProcessorPil(size=size, patch_size=4)
    template = TEMPLATE.replace("IMAGE", "'<vision_start><image><vision_end>'")
    processor = transformers.PaddleOCRVLProcessor(images, tokenizer, chat_template=template)
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = TEXT | {"num_attention_heads": 2, "head_dim": 8, "rope_parameters": rotary}
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in special.items()}
    return _model("paddleocr_vl", text_config=text, vision_config={**tiny.VIT, "patch_size": 4}, **ids), processor


def clip():
    model = tiny.build("AutoModel", "clip", {"text_config": tiny.TEXT, "vision_config": tiny.VIT, "projection_dim": 8})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    tokenizer = tiny.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return model, transformers.CLIPProcessor(images, tokenizer)


def paligemma():
    """Its whole prompt attends to itself, and it has no chat template."""
    tokenizer, images = _tokenizer(), transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer.add_special_tokens({"bos_token": "[CLS]"})
    images.image_seq_length = 4
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    vision = {**tiny.VIT, "model_type": "siglip_vision_model", "vision_use_head": False}
    text = {**TEXT, "vocab_size": 1400, "model_type": "gemma"}
    settings = {"image_token_id": processor.image_token_id, "projection_dim": 16, "hidden_size": 16}
    return _model("paligemma", vision_config=vision, text_config=text, **settings), processor
