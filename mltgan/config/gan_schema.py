"""The config of a GAN run: the encoder, the generator, the discriminator and the two training phases."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mltgan.config.fields import (
    ComponentSection,
    Dimension,
    DistinctNames,
    Fraction,
    FractionBelowOne,
    ImageSize,
    LayerCount,
    SketchSize,
    TokenCount,
    define_key,
)
from mltgan.config.schema import PhaseConfig, RunConfig

Variant = Literal["dm-gan", "tdm-gan", "mdm-gan", "mlt-gan"]
BackboneWeights = Literal["pretrained", "random"]
Resolution = Literal[32, 64, 128, 256, 512, 1024]

STAGE_COUNT = 3
MIN_INCEPTION_IMAGE_SIZE = 75


def compute_resolution(initial_widths: object, detail_width: object) -> int | None:
    """Return the output resolution for these values of the `generator` section, or None if it is invalid."""
    if not isinstance(initial_widths, list | tuple):
        return None
    resolution = (32 if detail_width else 16) * 2 ** len(initial_widths)
    return resolution if resolution in get_args(Resolution) else None


class EncoderConfig(ComponentSection):
    """The `encoder` section: the text-image encoder that conditions the generator."""

    text_encoder: str = define_key(
        "The text encoder: bilstm, pretrained (a frozen T5, CLIP or BERT), or a plugin's.", "pretrain", default="bilstm"
    )
    backbone: str = define_key(
        "Frozen image backbone: inception_v3, resnet18 or a plugin's. pretrain-encoder --albef records albef.",
        "pretrain",
    )
    backbone_weights: BackboneWeights = define_key("pretrained, or random for benchmarks.", "pretrain")
    image_size: ImageSize = define_key("Input resolution of the image backbone, in pixels.", "pretrain")
    embedding_size: Dimension = define_key("Word embedding dimension.", "pretrain")
    width: Annotated[Dimension, Field(multiple_of=2)] = define_key(
        "Hidden size of the word, sentence, region and image embeddings.", "pretrain"
    )
    dropout: FractionBelowOne = define_key("Dropout probability on the word embeddings.", "pretrain")
    pooling: str = define_key("Bilinear pooling of the text-image fusion: mfb, mcb or a plugin's.", "pretrain")
    mfb_factor: Annotated[int, Field(ge=1, le=64)] = define_key("MFB's factor count k.", "pretrain")
    sketch_size: SketchSize = define_key("MCB's count sketch dimension d.", "pretrain")

    @model_validator(mode="after")
    def _validate_image_size(self) -> Self:
        if self.backbone == "inception_v3" and self.image_size < MIN_INCEPTION_IMAGE_SIZE:
            raise ValueError(f"inception_v3 needs image_size >= {MIN_INCEPTION_IMAGE_SIZE}, got {self.image_size}")
        return self

    @model_validator(mode="after")
    def _validate_text_encoder(self) -> Self:
        if self.backbone == "albef" and self.text_encoder != "bilstm":
            raise ValueError(f"--albef supplies the text encoder, so remove text_encoder={self.text_encoder}")
        return self


class GeneratorConfig(ComponentSection):
    """The `generator` section."""

    type: str = define_key(
        "The generator: dynamic_memory (DM-GAN's), or a plugin's.", "train", default="dynamic_memory"
    )
    latent_dim: Dimension = define_key("Latent dimension: the size of the noise vector z (z_dim, nz).", "train")
    condition_dim: Dimension = define_key("Dimension of the conditioning augmentation's output.", "train")
    resolution: Resolution = define_key(
        "Output resolution (img_size, image size): a power of two from 32 to 1024. initial_widths follows it.",
        "train",
        default=256,
    )
    initial_widths: Annotated[list[Dimension], Field(min_length=1, max_length=6)] = define_key(
        "Channels at 4, 8, ... pixels. n entries give 16 * 2^n pixels, or twice that with detail_width.", "train"
    )
    width: Dimension = define_key("Channels of the first stage's output (ngf).", "train")
    refined_widths: tuple[Dimension, Dimension] | None = define_key(
        "Channels of the second and third stages' outputs. null uses width.", "train", default=None
    )
    residual_blocks: Annotated[int, Field(ge=0, le=16)] = define_key("Residual blocks per refinement stage.", "train")
    refinement_blocks: Annotated[list[str], Field(max_length=16)] = define_key(
        "Plugins' blocks, added in this order after the residual blocks of each refinement stage.", "train", default=[]
    )
    layout_blocks: bool = define_key(
        "Add modulated residual blocks, self-attention and dynamic memories to the first stage, at 8 to 32 pixels.",
        "train",
        default=False,
    )
    detail_width: Dimension | None = define_key(
        "Channels of a thin block that doubles the third stage's resolution. null omits it.", "train", default=None
    )
    channel_gates: bool = define_key("Scale each upsampling block's channels by the latent and the text.", "train")
    max_tokens: TokenCount = define_key(
        "Maximum sequence length of a prompt in sampling: words, or twice as many subwords.", "train"
    )

    @model_validator(mode="before")
    @classmethod
    def _derive_resolution(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("resolution") is not None:
            return values
        # Invalid widths are reported by their own field.
        resolution = compute_resolution(values.get("initial_widths"), values.get("detail_width"))
        return values | {"resolution": resolution or 256}

    @model_validator(mode="after")
    def _validate_resolution(self) -> Self:
        if self.resolution != self.stage_resolutions[-1]:
            raise ValueError(
                f"resolution={self.resolution} contradicts initial_widths={self.initial_widths}, which gives "
                f"{self.stage_resolutions[-1]} pixels; set only one of them"
            )
        return self

    @property
    def gate_dim(self) -> int | None:
        """The input size of the channel gates, or None without them."""
        return self.condition_dim + self.latent_dim if self.channel_gates else None

    @property
    def stage_resolutions(self) -> list[int]:
        """The side of each stage's output image in pixels, smallest first."""
        first_resolution = 4 * 2 ** len(self.initial_widths)
        return [first_resolution, 2 * first_resolution, (8 if self.detail_width else 4) * first_resolution]


class DiscriminatorConfig(ComponentSection):
    """The `discriminator` section."""

    type: str = define_key(
        "multiscale: DM-GAN's, one per stage. projected: Projected GAN heads on frozen features. Or a plugin's.",
        "train",
    )
    width: Dimension = define_key("Base channel count (ndf).", "train")
    backbones: Annotated[list[str], Field(min_length=1, max_length=8)] = define_key(
        "projected only: the frozen feature networks. Each is resnet18, or a timm model's name with its tag.",
        "train",
        default=["resnet18"],
    )
    transformer_blocks: LayerCount | None = define_key(
        "projected only: use only this many blocks of a ViT backbone. null uses all.", "train", default=None
    )
    transformer_image_size: ImageSize | None = define_key(
        "projected only: a ViT backbone's input resolution. null uses backbone_image_size.", "train", default=None
    )
    backbone_image_size: ImageSize = define_key("projected only: the backbones' input resolution, in pixels.", "train")
    backbone_weights: BackboneWeights | None = define_key(
        "projected only: the backbones' weights, pretrained or random. null uses encoder.backbone_weights.",
        "train",
        default=None,
    )
    normalization: Literal["spectral", "batch"] = define_key(
        "projected only: batch (BatchNorm) or spectral (spectral norm) in the heads.", "train"
    )
    random_projection: bool = define_key(
        "projected only: reduce the features' channels with a fixed random 1x1 convolution.", "train"
    )
    pixel_head: bool = define_key("projected only: add a head on the image itself.", "train")
    extra_downsampling_layers: Annotated[int, Field(ge=0, le=4)] = define_key(
        "projected only: logit map size = backbone_image_size / 16 / 2^extra_downsampling_layers.", "train"
    )
    contrastive_weight: NonNegativeFloat = define_key(
        "projected only: weight of the heads' image-text contrastive loss."
    )
    word_weight: NonNegativeFloat = define_key(
        "projected only: weight of the contrastive loss between words and image regions. 0 disables it.",
        "train",
        default=0,
    )

    @model_validator(mode="after")
    def _validate_logit_map_size(self) -> Self:
        min_image_size = 16 * 2**self.extra_downsampling_layers
        if self.backbone_image_size < min_image_size:
            raise ValueError(
                f"extra_downsampling_layers={self.extra_downsampling_layers} needs backbone_image_size >= "
                f"{min_image_size}, got {self.backbone_image_size}"
            )
        return self


class GanPhaseConfig(PhaseConfig):
    """The keys that the `pretrain` and `train` sections share."""

    cuda_graphs: bool = define_key("Replay each step as one CUDA graph, on a single GPU.")


class PretrainConfig(GanPhaseConfig):
    """The `pretrain` section: `mltgan pretrain-encoder`."""

    lr_decay: Annotated[float, Field(gt=0, le=1)] = define_key(
        "Learning-rate schedule (scheduler): exponential decay factor per epoch, down to a tenth of learning_rate."
    )
    text_max_grad_norm: PositiveFloat = define_key(
        "Gradient clipping (grad_clip): maximum gradient norm of the text encoder."
    )
    cached_crops: Annotated[int, Field(ge=0, le=1024)] = define_key(
        "Fixed crops per image, whose backbone features are cached except on CUDA. 0 draws a new crop every time."
    )
    distillation_weight: FractionBelowOne = define_key(
        "Momentum distillation: weight of the teacher's soft targets in the sentence loss. 0 disables it.", "pretrain"
    )
    teacher_ema_decay: FractionBelowOne = define_key("EMA decay (momentum) of the distillation teacher.")


class TrainConfig(GanPhaseConfig, ComponentSection):
    """The `train` section: `mltgan train`."""

    image_conditioning_fraction: Fraction = define_key(
        "Real-image conditioning: fraction of examples fused with their own image. The paper has 1."
    )
    diffaugment_ramp_epochs: tuple[NonNegativeFloat, NonNegativeFloat] = define_key(
        "projected only: epochs over which the DiffAugment (augment) probability rises to 1. [0, 0] is always on."
    )
    warmup_steps: NonNegativeInt = define_key(
        "Learning-rate warm-up: steps over which the generator's rate rises linearly from 0.", default=0
    )
    discriminator_only_steps: NonNegativeInt = define_key(
        "Steps before warmup_steps in which only the discriminator learns. They protect a fine-tuned model.", default=0
    )
    lr_decay_fraction: Fraction = define_key(
        "Learning-rate schedule: the final fraction of steps or epochs, over which both rates fall linearly to 0.",
        default=0,
    )
    generator_lr_multiplier: PositiveFloat = define_key(
        "The generator's learning rate (g_lr), relative to the discriminator's (d_lr, TTUR).", default=1
    )
    orthogonalize_gradients: bool = define_key(
        "Muon's orthogonalization of the generator's gradients, ahead of Adam.", "train", default=False
    )
    adversarial_loss: Literal["hinge", "non_saturating"] | None = define_key(
        "GAN loss: hinge or non_saturating. null is non_saturating for multiscale, and hinge for projected.",
        default=None,
    )
    r1_weight: NonNegativeFloat = define_key(
        "R1 regularization (gamma, gradient penalty) of the discriminator on real images. 0 disables it.", default=0
    )
    micro_batches: PositiveInt = define_key(
        "Gradient accumulation (gradient_accumulation_steps, grad_accum): parts into which each batch is split.",
        default=1,
    )
    kl_weight: NonNegativeFloat = define_key("Weight of the conditioning augmentation's KL divergence loss.")
    damsm_weight: NonNegativeFloat = define_key("Weight (lambda) of the DAMSM image-text matching loss.")
    frechet_weight: NonNegativeFloat = define_key(
        "projected only: weight of the Frechet distance loss on each backbone's embeddings.", "train", default=0
    )
    patch_frechet_weight: NonNegativeFloat = define_key(
        "projected only: weight of the Frechet distance loss on the patches of each feature map.", "train", default=0
    )
    reconstruction_weight: NonNegativeFloat = define_key(
        "projected only: initial weight of the perceptual loss, for which each latent encodes a real image.",
        "train",
        default=0,
    )
    reconstruction_steps: PositiveInt = define_key(
        "Steps over which that loss and the encoding fade out. They end sooner if DiffAugment starts.", default=3000
    )
    extra_losses: DistinctNames = define_key("Plugins' losses, added to the generator's.", "train", default=[])
    ema_decay: FractionBelowOne = define_key("Maximum decay of the generator's exponential moving average (EMA).")
    ema_rampup: PositiveFloat = define_key("EMA half-life as a fraction of the steps so far, until ema_decay applies.")
    bn_calibration_batches: PositiveInt = define_key(
        "BatchNorm recalibration: batches from which the EMA generator's statistics are recomputed."
    )
    preview_every: PositiveInt = define_key("Steps between preview grids of samples.")
    gradient_checkpointing: bool = define_key(
        "Gradient checkpointing (activation checkpointing): less memory, for about a third more time."
    )
    check_encoder: bool = define_key("Before a new GAN trains, refuse an encoder whose retrieval is at chance level.")
    export_discriminator: bool = define_key(
        "Store the discriminator in model files, so that fine-tuning continues from it.", default=False
    )
    snapshot_epochs: PositiveFloat = define_key("Epochs between the model snapshots that a run keeps.")
    snapshot_budget_gb: NonNegativeFloat = define_key("Disk budget of a run's snapshots, in GB. 0 disables snapshots.")


class GanConfig(RunConfig):
    """The complete config of a GAN run."""

    variant: Variant = define_key(
        "dm-gan, tdm-gan (adds channel attention), mdm-gan (adds fusion) or mlt-gan (adds both).", "pretrain"
    )
    encoder: EncoderConfig
    generator: GeneratorConfig
    discriminator: DiscriminatorConfig
    pretrain: PretrainConfig
    train: TrainConfig
