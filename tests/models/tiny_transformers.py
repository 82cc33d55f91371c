"""Tiny transformers detectors with random weights, saved as a user's pretrained model would be."""

import torch
import transformers

SIDE = 96
CLASS_NAMES = ["N/A", "star", "cat", "N/A", "Disc"]
CONVNEXT = {"model_type": "convnext", "hidden_sizes": [24, 32, 48], "depths": [1, 1, 1], "num_stages": 3}
DETR = {
    "backbone_config": CONVNEXT | {"out_indices": [3], "layer_scale_init_value": 1.0},
    "d_model": 32,
    "num_queries": 12,
    "dropout": 0.0,
    "encoder_layers": 1,
    "encoder_ffn_dim": 64,
    "encoder_attention_heads": 4,
    "decoder_layers": 2,
    "decoder_ffn_dim": 64,
    "decoder_attention_heads": 4,
}
RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32, 48], "depths": [1, 1, 1]}
RT_DETR = DETR | {
    "backbone_config": RESNET | {"layer_type": "basic", "out_indices": [2, 3]},
    "freeze_backbone_batch_norms": False,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [32, 48],
    "feat_strides": [8, 16],
    "encode_proj_layers": [1],
    "hidden_expansion": 0.5,
    "decoder_in_channels": [32, 32],
    "num_feature_levels": 2,
    "num_queries": 20,
    "num_denoising": 8,
}
VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2, "patch_size": 8}
RF_DETR = {
    "backbone_config": VIT | {"model_type": "rf_detr_dinov2", "image_size": SIDE, "num_windows": 2, "out_indices": [2]},
    "d_model": 32,
    "num_queries": 20,
    "group_detr": 2,
    "dropout": 0.0,
    "c2f_num_blocks": 1,
    "decoder_layers": 2,
    "decoder_ffn_dim": 64,
    "decoder_self_attention_heads": 4,
    "decoder_cross_attention_heads": 4,
}
LW_VIT = {"model_type": "lw_detr_vit", "num_windows": 4, "window_block_indices": [0], "out_indices": [2]}
FITTED = ("DetrImageProcessor", {"shortest_edge": SIDE, "longest_edge": 160})
SQUARE = {"height": SIDE, "width": SIDE}
# The config and the image processor with its size, by model type.
TINY_MODELS = {
    "detr": (DETR, FITTED),
    "rt_detr": (RT_DETR, ("RTDetrImageProcessor", SQUARE)),
    "d_fine": (RT_DETR | {"max_num_bins": 16, "depth_mult": 0.34}, ("RTDetrImageProcessor", SQUARE)),
    "rf_detr": (RF_DETR, ("RfDetrImageProcessor", SQUARE)),
    "conditional_detr": (DETR, ("ConditionalDetrImageProcessor", FITTED[1])),
    "dab-detr": ({key: DETR[key] for key in DETR if key != "d_model"} | {"hidden_size": 32}, FITTED),
    "deformable_detr": (DETR | {"num_feature_levels": 2, "with_box_refine": True}, FITTED),
    "deimv2": (RT_DETR | {"max_num_bins": 16}, ("RTDetrImageProcessor", SQUARE)),
    "lw_detr": (
        RF_DETR | {"backbone_config": VIT | LW_VIT, "projector_scale_factors": [1.0]},
        ("DeformableDetrImageProcessor", SQUARE),
    ),
    "rt_detr_v2": (RT_DETR | {"decoder_n_levels": 2}, ("RTDetrImageProcessor", SQUARE)),
    "table-transformer": (DETR, FITTED),
    "yolos": (
        VIT | {"intermediate_size": 64, "image_size": [SIDE, SIDE], "num_detection_tokens": 12},
        ("YolosImageProcessor", FITTED[1]),
    ),
}


def save_tiny_model(model_type, directory, noise=0.0, **changes):
    """Write a model and its image processor. `noise` on the weights makes the queries' predictions differ."""
    torch.manual_seed(0)
    table, (processor_name, size) = TINY_MODELS[model_type]
    table = table | {"id2label": dict(enumerate(CLASS_NAMES)), "tie_word_embeddings": model_type != "d_fine"} | changes
    network = transformers.AutoModelForObjectDetection.from_config(
        transformers.AutoConfig.for_model(model_type, **table)
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += noise * parameter.requires_grad * torch.randn_like(parameter)
    network.save_pretrained(directory)
    getattr(transformers, processor_name)(size=size).save_pretrained(directory)
    return directory
