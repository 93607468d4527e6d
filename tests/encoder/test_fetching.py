"""Those that name a model download it."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from hpc_assets.encoder.backbone import Backbone, transformers_config
from hpc_assets.encoder.blueprint import Blueprint
from hpc_assets.encoder.device import to_device
from hpc_assets.encoder.fetching import Wanted, fetch_backbone
from hpc_assets.encoder.known import KNOWN, canonical_name
from hpc_assets.errors import StudyError

TINY_VIT = {"depth": 1, "embed_dim": 24, "num_heads": 2}


def features(backbone, tiles):
    with torch.inference_mode():
        return backbone(to_device(tiles, torch.device("cpu")))


def assert_alike(found, expected):
    """Pillow rounds to bytes after resizing."""
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.fixture(scope="module")
def tissue(data):
    files = sorted(data("tiles/kather2016").rglob("*.jpg"))[::1500]
    return np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_a_timm_model_gives_what_timms_own_transform_gives(tissue, name):
    backbone, width = fetch_backbone(Wanted(name))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.fromarray(tile)) for tile in tissue]))
    assert width == 512
    assert_alike(features(backbone, tissue), expected)


def test_a_transformers_model_gives_what_its_own_processor_gives(tissue):
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    backbone, width = fetch_backbone(Wanted(name, pooling="class+mean"))
    pixels = AutoImageProcessor.from_pretrained(name)(list(tissue), return_tensors="pt")
    tokens = AutoModel.from_pretrained(name)(**pixels).last_hidden_state
    assert width == 768
    assert_alike(features(backbone, tissue), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def test_a_local_folder_is_read_with_its_arguments_and_its_preprocessing(tiles, tmp_path):
    arguments = TINY_VIT | {"img_size": 32, "reg_tokens": 2, "global_pool": ""}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments).eval()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    own = {"input_size": [3, 32, 32], "mean": [0.7] * 3, "std": [0.2] * 3, "crop_pct": 1}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "num_classes": 0}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": own}))
    tokens = model((to_device(tiles, torch.device("cpu")) - 0.7) / 0.2).detach()
    for pooling, expected in ((None, tokens[:, 0]), ("mean", tokens[:, 3:].mean(1))):
        backbone, _ = fetch_backbone(Wanted("ours", tmp_path, pooling=pooling))
        assert torch.allclose(features(backbone, tiles), expected, atol=1e-5)


def test_a_local_file_must_be_of_that_very_architecture(tmp_path):
    name, scaled = "vit_tiny_patch16_224", TINY_VIT | {"init_values": 1e-5}
    torch.save(timm.create_model(name, **scaled).state_dict(), file := tmp_path / "weights.bin")
    assert fetch_backbone(Wanted(name, file, scaled))[1] == 24
    with pytest.raises(StudyError, match=r"has to spare 2 tensors, such as blocks\.0\.ls1"):
        fetch_backbone(Wanted(name, file, TINY_VIT))
    with pytest.raises(StudyError, match=r"lacks 14 tensors.*encoder\.options"):
        fetch_backbone(Wanted(name, file, scaled | {"depth": 2}))


@pytest.mark.parametrize(
    ("name", "millions", "width"),
    [
        ("MahmoodLab/UNI", 303, 1024),
        ("uni_v2", 681, 1536),
        ("paige-ai/Virchow", 631, 2560),
        ("hf-hub:paige-ai/Virchow2", 631, 2560),
        ("bioptimus/H-optimus-0", 1135, 1536),
        ("gigapath", 1135, 1536),
    ],
)
def test_gated_models_are_built_to_their_published_size(name, millions, width):
    known = KNOWN[canonical_name(name)]
    parts = (known.architecture, known.arguments, known.preprocessing, known.pooling)
    with torch.device("meta"):
        backbone = Backbone(Blueprint("timm", *parts))
        assert backbone(torch.empty(1, 3, 256, 256)).shape == (1, width)
    assert round(sum(each.numel() for each in backbone.parameters()) / 1e6) == millions


def test_a_models_own_code_is_never_run(tmp_path):
    config = {"model_type": "vit", "auto_map": {"AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StudyError, match="needs code of its own"):
        fetch_backbone(Wanted("ours", tmp_path))
    kernel = {"attn_implementation": "someone/kernel", "_attn_implementation_internal": "someone/k"}
    assert transformers_config("vit", kernel)._attn_implementation is None


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (Wanted("resnet18.a9"), "timm has no such model, but has .*resnet18"),
        (Wanted("resnet18.a1_in1k", pooling="class"), "gives a map and no tokens"),
    ],
)
def test_a_model_that_cannot_serve_is_refused(wanted, message):
    with pytest.raises(StudyError, match=message):
        fetch_backbone(wanted)
