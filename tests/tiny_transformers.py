"""Tiny transformers models with random weights, saved as a user would save them."""

import torch
import transformers as tf

NAMES = {"id2label": {0: "cat", 1: "dog", 2: "bird"}}
VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "patch_size": 8,
    "image_size": 32,
}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "image_size": 32}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
DETR = {
    "d_model": 32,
    "num_queries": 5,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
}
SEGFORMER = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "sr_ratios": [2, 1],
    "hidden_sizes": [8, 16],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [1, 2],
    "mlp_ratios": [2, 2],
    "decoder_hidden_size": 8,
}
SQUARE = {"height": 32, "width": 32}
EDGES = {"shortest_edge": 48, "longest_edge": 80}


def _detr(name):
    backbone = tf.ResNetConfig(**RESNET, out_indices=[2])
    config = getattr(tf, f"{name}Config")(backbone_config=backbone, **DETR, **NAMES)
    processor = getattr(tf, f"{name}ImageProcessorPil")(size=EDGES)
    return getattr(tf, f"{name}ForObjectDetection")(config), processor


MODELS = {
    "swin": lambda: (
        tf.SwinForImageClassification(tf.SwinConfig(**SWIN, **NAMES)),
        tf.ViTImageProcessorPil(size=SQUARE, resample=3),
    ),
    "vit": lambda: (
        tf.ViTForImageClassification(tf.ViTConfig(**VIT, **NAMES)),
        tf.ViTImageProcessorPil(size=SQUARE),
    ),
    "dinov2": lambda: (
        tf.Dinov2Model(tf.Dinov2Config(**VIT | {"image_size": 48})),
        tf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=SQUARE),
    ),
    "segformer": lambda: (
        tf.SegformerForSemanticSegmentation(tf.SegformerConfig(**SEGFORMER, **NAMES)),
        tf.SegformerImageProcessorPil(size=SQUARE, do_reduce_labels=True),
    ),
    "upernet": lambda: (
        tf.UperNetForSemanticSegmentation(
            tf.UperNetConfig(
                backbone_config=tf.SwinConfig(**SWIN, out_indices=[1, 2]),
                hidden_size=8,
                use_auxiliary_head=False,
                **NAMES,
            )
        ),
        tf.SegformerImageProcessorPil(size=SQUARE),
    ),
    "yolos": lambda: (
        tf.YolosForObjectDetection(
            tf.YolosConfig(**VIT | {"image_size": [48, 80]}, num_detection_tokens=5, **NAMES)
        ),
        tf.YolosImageProcessorPil(size=EDGES),
    ),
    "detr": lambda: _detr("Detr"),
    "conditional-detr": lambda: _detr("ConditionalDetr"),
}


def save(folder, *parts):
    """Saves a model and its processor, and returns the MODEL argument."""
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


def make(name):
    """The model, with weights large enough that every layer matters, and its processor."""
    torch.manual_seed(0)
    model, processor = MODELS[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.eval(), processor
