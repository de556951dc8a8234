"""The initial weights of an ALBEF: from pretrained backbones, from another task's model, or from a released checkpoint.

A released checkpoint is one of the `.pth` files that Salesforce published with the paper.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from mltgan.backbones.base import get_normalization_buffers
from mltgan.backbones.hub_models import BERT_KEY_RENAMES, BertHubModel, VitHubModel
from mltgan.backbones.pretrained_weights import read_state_dict
from mltgan.backbones.state_dicts import StateDict, add_prefix, rename_keys, strip_prefix
from mltgan.common.errors import UserError
from mltgan.config.vl_schema import AlbefConfig
from mltgan.layers.bert import initialize_bert_weights
from mltgan.vl.albef.model import AlbefModel
from mltgan.vl.base import AlbefModelConfig

RELEASED_IMAGE_MEAN = (0.48145466, 0.4578275, 0.40821073)
RELEASED_IMAGE_STD = (0.26862954, 0.26130258, 0.27577711)
RELEASED_VIT_LAYER_NORM_EPS = 1e-6
RELEASED_VIT_KEY_RENAMES = {
    r"^cls_token": "class_token",
    r"^pos_embed": "position_embeddings",
    r"^patch_embed\.proj": "patch_embedding",
    r"^blocks\.": "layers.",
    r"attn\.qkv\.": "self_attn.in_proj_",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"mlp\.fc": "linear",
}
# `itm_head` has the same name in both.
RELEASED_HEAD_KEY_RENAMES = {
    r"^vision_proj\.": "image_projection.",
    r"^text_proj\.": "text_projection.",
    r"^temp$": "temperature",
    r"^ta_head\.": "heads.assignment.0.",
}


@dataclass
class InitialWeights:
    """The ALBEF that a run is initialized from.

    Attributes:
        path: The file that the weights were read from.
        state_dict: The weights, with the keys of `AlbefModel` and its subclasses.
        model_config: The config of an mltgan model file, or None for a released checkpoint.
    """

    path: Path
    state_dict: StateDict
    model_config: AlbefModelConfig | None


def count_layers(initial_weights: InitialWeights) -> dict[str, int]:
    """Return the values of the `albef` keys vision_layers, text_layers and fusion_layers that the weights have."""
    state_dict = initial_weights.state_dict
    return {
        "vision_layers": _count_submodules(state_dict, "vision.layers."),
        "text_layers": _count_submodules(state_dict, "text.layers."),
        # Paired layers count as one, and share one key and value projection.
        "fusion_layers": _count_submodules(state_dict, "fusion.cross_key_values."),
    }


def load_backbone_state_dict(config: AlbefConfig) -> StateDict:
    """Return the weights of the pretrained BERT and ViT, with the keys of `AlbefModel`."""
    bert = BertHubModel(config.text_model).load_state_dict()
    vit = VitHubModel(config.vision_model).load_state_dict()
    return _split_bert(bert, config.text_layers, config.fusion_layers) | add_prefix(vit, "vision.")


def read_released_checkpoint(path: Path) -> InitialWeights:
    """Read and convert a released checkpoint. Its momentum model and queues are ignored."""
    checkpoint = read_state_dict(path)
    bert = rename_keys(strip_prefix(checkpoint, "text_encoder."), BERT_KEY_RENAMES)
    cross_attention_keys = [key for key in bert if re.fullmatch(r"layers\.\d+\.cross_attention\.query\.weight", key)]
    if not cross_attention_keys or "visual_encoder.pos_embed" not in checkpoint:
        raise UserError(
            f"{path} is not an ALBEF checkpoint: it needs a visual_encoder, and a text_encoder with cross-attention."
        )
    fusion_layer_count = len(cross_attention_keys)
    text_layer_count = _count_submodules(bert, "layers.") - fusion_layer_count
    # Only the NLVR checkpoints have paired layers, and thus twice as many fusion layers as text layers.
    has_paired_layers = fusion_layer_count == 2 * text_layer_count
    layers_per_block = 2 if has_paired_layers else 1
    state_dict = _split_bert(bert, text_layer_count, fusion_layer_count // layers_per_block, layers_per_block)

    state_dict |= rename_keys(checkpoint, RELEASED_HEAD_KEY_RENAMES)
    classifier_prefix = "heads.nlvr." if has_paired_layers else "heads.entailment."
    state_dict |= _replace_prefix(checkpoint, "cls_head.", classifier_prefix)

    vit = rename_keys(strip_prefix(checkpoint, "visual_encoder."), RELEASED_VIT_KEY_RENAMES)
    vit |= get_normalization_buffers(RELEASED_IMAGE_MEAN, RELEASED_IMAGE_STD)
    state_dict |= add_prefix(vit, "vision.")

    # This is empty unless the checkpoint is for VQA.
    decoder_bert = rename_keys(strip_prefix(checkpoint, "text_decoder."), BERT_KEY_RENAMES)
    decoder = rename_keys(_split_bert(decoder_bert, 0, fusion_layer_count), {r"^text\.": ""})
    state_dict |= add_prefix(decoder, "decoder.")
    return InitialWeights(path, state_dict, model_config=None)


def load_initial_weights(model: AlbefModel, state_dict: StateDict) -> None:
    """Initialize `model` as BERT does, then load the weights that `state_dict` has. It may be empty.

    Paired layers and the answer decoder start as copies of the fusion layers, unless `state_dict` has them. The
    message of a `UserError` is a clause about `state_dict`, for the caller to complete.
    """
    initialize_bert_weights(model)
    if not state_dict:
        return
    position_embeddings = model.vision.interpolate_position_embeddings(state_dict["vision.position_embeddings"])
    state_dict = state_dict | {"vision.position_embeddings": position_embeddings}
    state_dict = _get_decoder_defaults(model, state_dict) | state_dict
    state_dict |= _get_paired_layers(model, state_dict)

    model_state_dict = model.state_dict()
    for key, tensor in model_state_dict.items():
        if key in state_dict:
            actual_shape = list(state_dict[key].shape)
            if actual_shape != list(tensor.shape):
                raise UserError(f"its {key} has shape {actual_shape}, and the model expects {list(tensor.shape)}")
            model_state_dict[key] = state_dict[key]
        elif key.startswith(("vision.", "text.")):
            raise UserError(f"it has no tensor {key}")
    model.load_state_dict(model_state_dict)


def _get_decoder_defaults(model: AlbefModel, state_dict: StateDict) -> StateDict:
    """Return the text embeddings, the fusion layers and the MLM head, with the keys of the answer decoder."""
    decoder = _replace_prefix(state_dict, "text.embeddings.", "embeddings.")
    decoder |= {key: tensor for key, tensor in state_dict.items() if key.startswith(("fusion.", "mlm_head."))}
    # The decoder attends to text, so the projections of image features fit it only if both have one hidden size.
    if model.config.vision.hidden_size != model.config.text.hidden_size:
        decoder = {key: tensor for key, tensor in decoder.items() if not key.startswith("fusion.cross_key_values.")}
    return add_prefix(decoder, "decoder.")


def _get_paired_layers(model: AlbefModel, state_dict: StateDict) -> StateDict:
    """Return two copies of each fusion layer if only `model` has paired layers, and otherwise nothing."""
    expected_count = len(model.fusion.layers)
    actual_count = _count_submodules(state_dict, "fusion.layers.")
    if actual_count > expected_count:
        raise UserError(f"its fusion layers are paired, which the task {model.config.task} cannot use")
    paired_layers: StateDict = {}
    if actual_count < expected_count:
        for index in range(expected_count):
            paired_layers |= _replace_prefix(state_dict, f"fusion.layers.{index // 2}.", f"fusion.layers.{index}.")
    return paired_layers


def _split_bert(bert: StateDict, text_layer_count: int, block_count: int, layers_per_block: int = 1) -> StateDict:
    """Assign BERT's first layers to the text encoder, and its next to the blocks of the fusion encoder."""
    state_dict = _replace_prefix(bert, "embeddings.", "text.embeddings.")
    state_dict |= _replace_prefix(bert, "mlm_head.", "mlm_head.")
    for index in range(text_layer_count):
        state_dict |= _replace_prefix(bert, f"layers.{index}.", f"text.layers.{index}.")
    for index in range(layers_per_block * block_count):
        layer = strip_prefix(bert, f"layers.{text_layer_count + index}.")
        state_dict |= add_prefix(layer, f"fusion.layers.{index}.")
        block_index = index // layers_per_block
        state_dict |= _replace_prefix(layer, "cross_key_value.", f"fusion.cross_key_values.{block_index}.")
    return state_dict


def _replace_prefix(state_dict: StateDict, old_prefix: str, new_prefix: str) -> StateDict:
    """Return only the entries under `old_prefix`, with `new_prefix` in its place."""
    return add_prefix(strip_prefix(state_dict, old_prefix), new_prefix)


def _count_submodules(state_dict: StateDict, prefix: str) -> int:
    return len({key.partition(".")[0] for key in strip_prefix(state_dict, prefix)})
