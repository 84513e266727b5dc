"""Tiny models of transformers, saved as the Hub holds them."""

import json

import torch

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SIZES | {"image_size": 16, "patch_size": 8}


def save_model(folder, kind="vit"):
    """Returns what its features should be for a normalised batch."""
    import transformers as hf

    torch.manual_seed(0)
    if kind == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(**VISION))
        features = lambda images: model.vit(images).last_hidden_state[:, 0]  # noqa: E731
    elif kind == "clip":
        model = hf.CLIPModel(hf.CLIPConfig(text_config=SIZES, vision_config=VISION))
        features = lambda images: model.vision_model(images).pooler_output  # noqa: E731
    else:
        resnet = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
        model = hf.ResNetModel(resnet) if kind == "resnet" else hf.Dinov2Model(hf.Dinov2Config(**VISION))
        features = lambda images: model(images).pooler_output.flatten(1)  # noqa: E731
    model.eval().save_pretrained(folder)
    processor = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2] * 3, "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return features
