"""The registry of vision-language model classes, and the functions that configure, build and initialize a model."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from mltgan.backbones.hub_models import BertHubModel, ResNetHubModel, VitHubModel
from mltgan.common.errors import UserError
from mltgan.common.paths import expand_path
from mltgan.config.task_specs import TaskHead, VlModelName
from mltgan.config.vl_schema import AlbefConfig, AlbefRunConfig, McbRunConfig, TransformerConfig, VlConfig
from mltgan.data.records import Example
from mltgan.data.vocabulary import Vocabulary
from mltgan.vl.albef.classification import AlbefForClassification
from mltgan.vl.albef.convert_weights import (
    RELEASED_VIT_LAYER_NORM_EPS,
    InitialWeights,
    load_backbone_state_dict,
    load_initial_weights,
)
from mltgan.vl.albef.grounding import build_grounding_model
from mltgan.vl.albef.model import AlbefModel
from mltgan.vl.albef.retrieval import AlbefForRetrieval
from mltgan.vl.albef.tokenizer import SPECIAL_TOKENS, normalize_text
from mltgan.vl.albef.vqa import AlbefForVqa
from mltgan.vl.base import AlbefModelConfig, McbModelConfig, VisionLanguageModel
from mltgan.vl.mcb.grounding import McbForGrounding
from mltgan.vl.mcb.vqa import McbForVqa

# Each constructor takes its `ModelConfig`. config/task_specs.py maps each task to its head.
MODEL_CLASSES: dict[tuple[VlModelName, TaskHead], Callable[[Any], VisionLanguageModel]] = {
    ("albef", "retrieval"): AlbefForRetrieval,
    ("albef", "vqa"): AlbefForVqa,
    ("albef", "classification"): AlbefForClassification,
    ("albef", "grounding"): build_grounding_model,
    ("mcb", "vqa"): McbForVqa,
    ("mcb", "classification"): McbForVqa,  # The class names are its answer vocabulary.
    ("mcb", "grounding"): McbForGrounding,
}


def build_model(model_config: AlbefModelConfig | McbModelConfig) -> VisionLanguageModel:
    """Return the model of `model_config`, with random weights."""
    model_class = MODEL_CLASSES[model_config.model, model_config.task_spec.head]
    return model_class(model_config)


def build_pretrained_model(
    config: AlbefRunConfig | McbRunConfig, examples: Sequence[Example], base: InitialWeights | None = None
) -> VisionLanguageModel:
    """Return the model of a new run, initialized from `base` or else from the pretrained backbones.

    `examples` are the training examples. `base` is for ALBEF only, and its state dict is emptied to free the memory.
    """
    model = build_model(build_model_config(config, examples, base))
    if isinstance(config, McbRunConfig):
        model.vision.load_state_dict(ResNetHubModel(config.mcb.vision_model).load_state_dict())
        return model
    assert isinstance(model, AlbefModel)
    if base is not None:
        state_dict = base.state_dict
    elif config.albef.random_init_hidden_size:
        state_dict = {}
    else:
        state_dict = load_backbone_state_dict(config.albef)
    try:
        load_initial_weights(model, state_dict)
    except UserError as error:
        source = "the backbones" if base is None else base.path
        raise UserError(f"Cannot initialize the model from {source}: {error}.") from error
    state_dict.clear()
    return model


def rebuild_model(
    stored_model_config: AlbefModelConfig | McbModelConfig, config: AlbefRunConfig | McbRunConfig
) -> VisionLanguageModel:
    """Return the model of a resumed run, with random weights for the checkpoint to replace.

    The vocabularies, dimensions and backbone names are the stored ones. The other keys come from `config`.
    """
    section_name = stored_model_config.model
    section_values = getattr(config, section_name).model_dump(exclude={"vision_model", "text_model"})
    section = getattr(stored_model_config, section_name).model_copy(update=section_values)
    overrides = {section_name: section, "max_tokens": config.vl.max_tokens}
    return build_model(stored_model_config.model_copy(update=overrides))


def build_model_config(
    config: AlbefRunConfig | McbRunConfig, examples: Sequence[Example], base: InitialWeights | None = None
) -> AlbefModelConfig | McbModelConfig:
    """Return the model config of a new run. `examples` are the training examples, which define the vocabularies."""
    shared_fields = config.vl.model_dump(include={"task", "image_size", "max_tokens", "text_only"})
    shared_fields["answers"] = build_answer_vocabulary(config.vl, examples)
    if isinstance(config, McbRunConfig):
        return _build_mcb_model_config(config, examples, shared_fields)
    return _build_albef_model_config(config, examples, shared_fields, base)


def build_answer_vocabulary(config: VlConfig, examples: Sequence[Example]) -> list[str]:
    """Return the `answer_vocab_size` most frequent answers. A task with no answer vocabulary gets its class names."""
    if not config.task_spec.has_answer_vocabulary:
        return list(config.task_spec.classes)
    answer_counts: Counter[str] = Counter()
    for example in examples:
        answer_counts.update(example.answers)
    answers = sorted(answer_counts, key=lambda answer: (-answer_counts[answer], answer))
    return answers[: config.answer_vocab_size]


def _build_mcb_model_config(
    config: McbRunConfig, examples: Sequence[Example], shared_fields: dict[str, Any]
) -> McbModelConfig:
    texts: list[str] = []
    for example in examples:
        texts += [example.text, *example.choices]
    return McbModelConfig(
        **shared_fields,
        vocabulary=Vocabulary.from_captions(texts).words,
        mcb=config.mcb.model_copy(update={"vision_model": _strip_local_path(config.mcb.vision_model)}),
        architecture=ResNetHubModel(config.mcb.vision_model).read_architecture(),
    )


def _build_albef_model_config(
    config: AlbefRunConfig, examples: Sequence[Example], shared_fields: dict[str, Any], base: InitialWeights | None
) -> AlbefModelConfig:
    albef = config.albef
    if base is not None and base.model_config is not None:
        vision = base.model_config.vision
        text = base.model_config.text
        vocabulary = base.model_config.vocabulary
    else:
        vision, text, vocabulary = _get_backbone_configs(albef, examples)
        if base is not None:
            vision = vision.model_copy(update={"layer_norm_eps": RELEASED_VIT_LAYER_NORM_EPS})
    backbone_names = {
        "vision_model": _strip_local_path(albef.vision_model),
        "text_model": _strip_local_path(albef.text_model),
    }
    albef = albef.model_copy(update=backbone_names)
    return AlbefModelConfig(**shared_fields, vocabulary=vocabulary, albef=albef, vision=vision, text=text)


def _get_backbone_configs(
    albef: AlbefConfig, examples: Sequence[Example]
) -> tuple[TransformerConfig, TransformerConfig, list[str]]:
    """Return the dimensions of the ViT, those of BERT, and BERT's vocabulary."""
    hidden_size = albef.random_init_hidden_size
    if not hidden_size:
        bert = BertHubModel(albef.text_model)
        vision = VitHubModel(albef.vision_model).read_config(albef.vision_layers)
        text = bert.read_config(albef.text_layers + albef.fusion_layers)
        return vision, text, bert.read_vocabulary()
    transformer = TransformerConfig(
        hidden_size=hidden_size,
        num_attention_heads=max(2, hidden_size // 64),
        intermediate_size=4 * hidden_size,
        layer_norm_eps=1e-6,
        max_position_embeddings=512,
    )
    texts: list[str] = []
    for example in examples:
        texts += [normalize_text(example.text), *example.answers, *example.choices]
    return transformer, transformer, [*SPECIAL_TOKENS, *Vocabulary.from_captions(texts).words]


def _strip_local_path(model_name: str) -> str:
    """Return a hub id unchanged, and only the name of a directory: model files are shared, and must not leak paths."""
    path = expand_path(model_name)
    return path.name if path.is_dir() else model_name
