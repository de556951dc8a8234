"""The config of an ALBEF or MCB run."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mltgan.config.fields import (
    BaseConfig,
    Dimension,
    Fraction,
    FractionBelowOne,
    ImageSize,
    LayerCount,
    SketchSize,
    define_key,
)
from mltgan.config.schema import PhaseConfig, RunConfig
from mltgan.config.task_specs import TASK_SPECS, TaskSpec, VlModelName, VlTask

PoolingType = Literal["sum", "product", "concatenation", "mcb", "mfb"]


class TransformerConfig(BaseConfig):
    """The dimensions of a transformer. They come from a pretrained backbone and are stored in model files."""

    hidden_size: Dimension
    num_attention_heads: Dimension
    intermediate_size: Annotated[int, Field(ge=1, le=2**16)]
    layer_norm_eps: PositiveFloat
    max_position_embeddings: Annotated[int, Field(ge=0, le=2**16)]  # 0 for a pretrained ViT.


class VlConfig(PhaseConfig):
    """The `vl` section: `mltgan vl train`."""

    model: VlModelName = define_key("albef or mcb. Set it with --model.", "vl")
    task: VlTask = define_key("The task. Set it with --task.", "vl")
    image_size: ImageSize = define_key("Input resolution: images are resized to this square, in pixels.", "vl")
    smallest_crop: Fraction = define_key(
        "Minimum area fraction of the random resized crop. 0 disables cropping, flipping and RandAugment."
    )
    answer_vocab_size: Annotated[int, Field(ge=1, le=100_000)] = define_key(
        "Answer vocabulary: vqa chooses among this many of the most frequent training answers.", "vl"
    )
    text_only: bool = define_key("Text-only baseline: replace every image with uniform gray.", "vl")
    weight_decay: NonNegativeFloat = define_key("AdamW weight decay (wd), on matrices only.")
    warmup_steps: NonNegativeInt = define_key("Learning-rate schedule: steps of linear warmup.")
    warmup_start_lr: NonNegativeFloat = define_key("Learning-rate schedule: the rate at the start of warmup.")
    lr_decay_epochs: NonNegativeInt = define_key(
        "Learning-rate schedule: epochs of cosine decay to min_lr, applied once per epoch. 0 disables it."
    )
    min_lr: NonNegativeFloat = define_key("Learning-rate schedule: the rate at the end of the cosine decay.")

    @property
    def task_spec(self) -> TaskSpec:
        """The properties of `task`."""
        return TASK_SPECS[self.task]

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        if self.model not in self.task_spec.models:
            supported = ", ".join(spec.name for spec in TASK_SPECS.values() if self.model in spec.models)
            raise ValueError(f"{self.model} supports {supported}; for {self.task}, use {self.task_spec.models[0]}")
        if self.task_spec.has_boxes and self.smallest_crop:
            raise ValueError(f"{self.task} needs uncropped images: set smallest_crop=0, not {self.smallest_crop}")
        return self


class AlbefConfig(BaseConfig):
    """The `albef` section."""

    vision_model: str = define_key(
        "Vision backbone: hf://OWNER/NAME or a directory in Hugging Face's ViT format.", "vl"
    )
    text_model: str = define_key("Text backbone: hf://OWNER/NAME or a directory in Hugging Face's BERT format.", "vl")
    random_init_hidden_size: Annotated[int, Field(ge=0, le=4096, multiple_of=16)] = define_key(
        "Above 0, train from scratch: random backbones of this hidden size, with the training texts' vocabulary.", "vl"
    )
    vision_layers: LayerCount = define_key("ViT layers.", "vl")
    text_layers: LayerCount = define_key("BERT layers that encode the text alone.", "vl")
    fusion_layers: LayerCount = define_key("BERT layers with cross-attention to the image.", "vl")
    frozen_layers: NonNegativeInt = define_key("Freeze this many text layers and, above 0, the embeddings.", "vl")
    frozen_vision: bool = define_key("Freeze the ViT. With vl.smallest_crop=0, its features are cached.", "vl")
    pooled_grid_size: Annotated[int, Field(ge=0, le=64)] = define_key(
        "Above 0, average-pool the ViT's patches to this many per side.", "vl"
    )
    projection_size: Dimension = define_key("Dimension of the image-text contrastive (ITC) embeddings.", "vl")
    queue_size: Annotated[int, Field(ge=0, le=2**20)] = define_key("Momentum embeddings kept as ITC negatives.", "vl")
    teacher_ema_decay: FractionBelowOne = define_key("EMA decay (momentum) of the distillation teacher.")
    distillation_weight: FractionBelowOne = define_key("Momentum distillation: weight of the teacher's soft targets.")
    distillation_ramp_epochs: NonNegativeFloat = define_key("Epochs over which distillation_weight rises from 0.")
    contrastive_weight: NonNegativeFloat = define_key("Weight of the ITC loss.")
    hard_negatives: bool = define_key("Sample the negatives of ITM and text assignment by similarity, not uniformly.")
    rerank_top_k: PositiveInt = define_key("Re-ranking: candidates that retrieval re-ranks and that VQA decodes.")
    grad_cam_layer: NonNegativeInt = define_key("Index of the fusion layer that Grad-CAM reads.")
    dropout: FractionBelowOne = define_key("Dropout probability in BERT's layers.")
    rerank_itc_weight: NonNegativeFloat = define_key("Re-ranking: weight of the ITC logit added to the ITM logit.")
    itc_classifier: bool = define_key(
        "Classification: also train ITC, and add its similarities, weighted by the text, to the logits.",
        "vl",
        default=False,
    )
    grounding_method: Literal["itm", "itc"] = define_key(
        "Grounding heatmap: itm (Grad-CAM of the match logit), or itc (each patch's similarity to the phrase).",
        "vl",
        default="itm",
    )

    @model_validator(mode="after")
    def _validate_layer_indices(self) -> Self:
        if self.grad_cam_layer >= self.fusion_layers:
            raise ValueError(f"grad_cam_layer={self.grad_cam_layer} must be below fusion_layers={self.fusion_layers}")
        if self.frozen_layers > self.text_layers:
            raise ValueError(f"frozen_layers={self.frozen_layers} must be at most text_layers={self.text_layers}")
        return self


class McbConfig(BaseConfig):
    """The `mcb` section."""

    vision_model: str = define_key("Frozen ResNet backbone: hf://OWNER/NAME or a directory in timm's format.", "vl")
    pooling: PoolingType = define_key("Multimodal pooling: sum, product, concatenation, mcb or mfb.", "vl")
    sketch_size: SketchSize = define_key("MCB's count sketch dimension d.", "vl")
    mfb_output_dim: Dimension = define_key("MFB's output dimension o, with k = 5.", "vl")
    embedding_size: Dimension = define_key("Word embedding dimension.", "vl")
    lstm_size: Dimension = define_key("Hidden size of each of the two LSTM layers.", "vl")
    dropout: FractionBelowOne = define_key("Dropout probability after each LSTM layer.", "vl")
    glimpses: Annotated[int, Field(ge=0, le=16)] = define_key("Attention maps per image. 0 disables attention.", "vl")
    hidden_size: Dimension = define_key("Hidden size of the MLP that scores a region, a choice or a box.", "vl")
    box_size: Dimension = define_key("Dimension of the phrase and box embeddings in grounding.", "vl")
    mfb_signed_sqrt: bool = define_key("Apply MFB's signed square root, whose slope at 0 slows short runs.", "vl")
    projection_lr_multiplier: PositiveFloat = define_key(
        "Learning-rate multiplier of the projections in sum, product and mfb pooling.", "vl"
    )
    pooling_output_scale: PositiveFloat = define_key(
        "L2 norm of each pooled vector. With a larger one, the next layer learns in fewer steps.", "vl"
    )
    embedding_init_range: PositiveFloat = define_key(
        "Word embeddings are initialized uniformly within this range of 0.", "vl"
    )
    sketch_signed_sqrt: bool = define_key("Apply the signed square root in mcb pooling.", "vl", default=True)
    standardize_inputs: bool = define_key(
        "Apply BatchNorm to both inputs of each pooling, so that their means do not dominate the product.",
        "vl",
        default=False,
    )


class VisionLanguageConfig(RunConfig):
    """What the configs of ALBEF and MCB runs share."""

    vl: VlConfig


class AlbefRunConfig(VisionLanguageConfig):
    """The complete config of an ALBEF run."""

    albef: AlbefConfig


class McbRunConfig(VisionLanguageConfig):
    """The complete config of an MCB run."""

    mcb: McbConfig
