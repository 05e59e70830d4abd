"""Checkpoints that timm wrote, against timm's own loader and preprocessing."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from compiler.data import media
from compiler.errors import UnsupportedError
from tests import tiny
from tests.frontend.checkpoints import load
from tests.support import disturbed

timm = pytest.importorskip("timm")
slow = pytest.mark.slow


def written(folder, name, **settings):
    torch.manual_seed(0)
    timm.models.save_for_hf(disturbed(timm.create_model(name, **settings), 0.02), folder, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_resnet", {"num_classes": 7}),
        ("test_vit", {"pretrained_cfg_overlay": {"input_size": (1, 64, 96), "mean": (0.5,), "std": (0.2,)}}),
        *(
            pytest.param(name, {"num_classes": 5}, marks=slow)
            for name in ("test_efficientnet", "test_nfnet", "resnetblur18", "levit_128s", "eva02_tiny_patch14_224")
        ),
        pytest.param("swin_tiny_patch4_window7_224", {}, marks=slow),
    ],
)
def test_a_classifier_has_its_head_and_its_own_preprocessing(tmp_path, name, settings):
    model, picture = written(tmp_path / "timm", name, **settings), media.synthetic_image(0, (211, 300))
    subject = load(tmp_path / "timm")
    subject.save_files(tmp_path)
    picture = picture.convert("L") if model.pretrained_cfg["input_size"][0] == 1 else picture
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(picture).pixel_values
    assert torch.equal(pixels[0], timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture))
    torch.testing.assert_close(tiny.run(subject.calibration_program, [pixels])["logits"], model(pixels))
    assert subject.facts.task == "image-classification" and subject.calibration_program.example[0].shape == pixels.shape
    assert len(json.loads((tmp_path / "labels.json").read_text())) == model.num_classes


def test_a_network_without_a_head_gives_features_at_any_size(tmp_path):
    model = written(tmp_path / "timm", "test_resnet", num_classes=0)
    subject = load(tmp_path / "timm", image_size=(40, 56))
    subject.save_files(tmp_path)
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(media.synthetic_image(0)).pixel_values
    assert (subject.facts.task, pixels.shape) == ("image-feature-extraction", (1, 3, 40, 56))
    torch.testing.assert_close(tiny.run(subject.calibration_program, [pixels])["pooler_output"], model(pixels))


def test_a_vision_transformer_takes_another_size_when_told_to(tmp_path):
    written(tmp_path, "test_vit")
    subject = load(tmp_path, image_size=(32, 48), config={"model_args": {"dynamic_img_size": True}})
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, dynamic_img_size=True).eval()
    torch.testing.assert_close(
        tiny.run(subject.calibration_program, subject.calibration_program.example)["logits"],
        model(*subject.calibration_program.example),
    )


def test_a_backbone_loads_through_timm(tmp_path, monkeypatch):
    backbone = {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [4]}
    model = tiny.build("AutoModelForObjectDetection", "detr", tiny.SEQ2SEQ, 0.02, backbone_config=backbone)
    program = load(tiny.saved(tmp_path, model), image_size=(32, 32)).calibration_program
    torch.testing.assert_close(tiny.run(program, program.example)["logits"], model(*program.example).logits)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UnsupportedError, match=r"needs timm.*pip install"):
        load(tmp_path)


@slow
def test_the_installed_torchvision_leaves_transformers_working_elsewhere(tmp_path):
    code = "import transformers as t; t.BertModel, t.ViTImageProcessor(), t.AutoProcessor; import timm"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
