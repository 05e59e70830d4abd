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


def clip():
    model = tiny.build("AutoModel", "clip", {"text_config": tiny.TEXT, "vision_config": tiny.VIT, "projection_dim": 8})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    tokenizer = tiny.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return model, transformers.CLIPProcessor(images, tokenizer)


def paligemma():
    """Its whole prompt attends to itself, and it has no chat template."""
    tokenizer, images = _tokenizer(), transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    tokenizer.bos_token, images.image_seq_length = "[CLS]", 4
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    vision = {**tiny.VIT, "model_type": "siglip_vision_model", "vision_use_head": False}
    text = {**TEXT, "vocab_size": 1400, "model_type": "gemma"}
    settings = {"image_token_id": processor.image_token_id, "projection_dim": 16, "hidden_size": 16}
    return _model("paligemma", vision_config=vision, text_config=text, **settings), processor
