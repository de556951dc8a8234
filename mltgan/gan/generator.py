"""DM-GAN's three-stage generator (Zhu et al. 2019).

The first stage maps the latent z and the text condition to features. Each of the two refinement stages attends to the
words through a dynamic memory and doubles the resolution. `GeneratorConfig.stage_resolutions` lists the three sizes.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mltgan.common.errors import UserError
from mltgan.config.components import build_component
from mltgan.config.gan_schema import STAGE_COUNT, GeneratorConfig
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.base_generator import BaseGenerator, BlockShape, GeneratorOutput
from mltgan.gan.blocks import ResidualBlock, UpsampleBlock, initialize_weights
from mltgan.gan.conditioning_augmentation import ConditioningAugmentation
from mltgan.gan.dynamic_memory import DynamicMemory, MemoryOutput
from mltgan.gan.layout_blocks import MAX_LAYOUT_RESOLUTION, LayoutBlock
from mltgan.layers.saved_tensors import recompute_marked_tensors, unmark_recomputable
from mltgan.runtime.module_outputs import describe_output


class InitialStage(nn.Module):
    """G0 (INIT_STAGE_G in DM-GAN's code): a linear layer to 4x4 features, then upsampling blocks."""

    def __init__(self, config: GeneratorConfig, text_dim: int) -> None:
        super().__init__()
        input_dim = config.condition_dim + config.latent_dim
        block_channels = [*config.initial_widths, config.width]
        self.linear = nn.Linear(input_dim, 2 * block_channels[0] * 4 * 4, bias=False)
        self.norm = nn.BatchNorm1d(self.linear.out_features)
        self.blocks = nn.ModuleList()
        for in_channels, out_channels in pairwise(block_channels):
            self.blocks.append(UpsampleBlock(in_channels, out_channels, config.gate_dim))
        self.layout_blocks = nn.ModuleList()
        for index, channels in enumerate(block_channels[1:]):
            resolution = 8 * 2**index
            if config.layout_blocks and resolution <= MAX_LAYOUT_RESOLUTION:
                self.layout_blocks.append(LayoutBlock(config, text_dim, channels, resolution))

    def forward(self, conditioned_latent: Tensor, text: TextEmbeddings) -> Tensor:
        """Map [batch, condition_dim + latent_dim] to features [batch, config.width, resolution, resolution]."""
        features = functional.glu(self.norm(self.linear(conditioned_latent))).unflatten(1, (-1, 4, 4))
        features = features.contiguous(memory_format=torch.channels_last)
        for index, block in enumerate(self.blocks):
            features = block(features, conditioned_latent)
            if index < len(self.layout_blocks):
                features = self.layout_blocks[index](features, conditioned_latent, text)
        return features


class RefinementStage(nn.Module):
    """G1 and G2 (NEXT_STAGE_G in DM-GAN's code): dynamic memory, residual blocks, then one upsampling block.

    The blocks of `config.refinement_blocks` precede the upsampling block. `resolution` is that of the input.
    """

    gradient_checkpointing = False

    def __init__(
        self, config: GeneratorConfig, text_dim: int, in_channels: int, out_channels: int, resolution: int
    ) -> None:
        super().__init__()
        self.memory = DynamicMemory(in_channels, text_dim)
        # DM-GAN concatenates the memory's response with itself. The first block does that implicitly.
        self.residual_blocks = nn.ModuleList(
            ResidualBlock(2 * in_channels, duplicate_input=index == 0) for index in range(config.residual_blocks)
        )
        upsample_channels = 2 * in_channels if config.residual_blocks else in_channels
        self.upsample = UpsampleBlock(upsample_channels, out_channels, config.gate_dim)
        shape = BlockShape(upsample_channels, resolution, text_dim)
        self.extra_blocks = nn.ModuleList(
            build_component("block", name, config, shape) for name in config.refinement_blocks
        )

    def forward(
        self, features: Tensor, conditioned_latent: Tensor, text: TextEmbeddings
    ) -> tuple[Tensor, MemoryOutput]:
        """Map `features` [batch, in_channels, size, size] to [batch, out_channels, 2 * size, 2 * size]."""
        features_nhwc = features.permute(0, 2, 3, 1)
        memory_output = self.memory(features_nhwc.flatten(1, 2), text)
        features = memory_output.features.reshape(features_nhwc.shape).permute(0, 3, 1, 2)
        for block in self.residual_blocks:
            features = self._run_block(block, features)
        # These are not checkpointed, because a recomputation would draw other random numbers, as for dropout.
        for block in self.extra_blocks:
            block_output = block(features, text)
            if not isinstance(block_output, Tensor) or block_output.shape[1:] != features.shape[1:]:
                raise UserError(
                    f"The block {type(block).__name__} must return a tensor of its input's shape, "
                    f"{list(features.shape)}, got {describe_output(block_output)}."
                )
            features = block_output
        return self._run_block(self.upsample, features, conditioned_latent), memory_output

    def _run_block(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        if self.gradient_checkpointing:
            return unmark_recomputable(checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False))
        with recompute_marked_tensors(inputs[0]):
            return block(*inputs)


class DetailBlock(nn.Module):
    """Doubles the third stage's resolution, by adding a residual to its bilinearly upsampled image.

    It has no residual block and no memory, so it costs a fraction of a refinement stage at that resolution.
    """

    def __init__(self, config: GeneratorConfig, in_channels: int, channels: int) -> None:
        super().__init__()
        self.upsample = UpsampleBlock(in_channels, channels, config.gate_dim)
        self.to_rgb = nn.Conv2d(channels, 3, 3, padding=1, bias=False)

    def forward(self, images: Tensor, features: Tensor, conditioned_latent: Tensor) -> Tensor:
        """Map `images` [batch, 3, size, size], before the tanh, and their `features` to twice the size."""
        residual = self.to_rgb(self.upsample(features, conditioned_latent))
        # On 3 channels, the CPU kernel is 3x faster in NCHW. The sum keeps the first operand's channels-last format.
        return residual + functional.interpolate(images.contiguous(), scale_factor=2, mode="bilinear")


class Generator(BaseGenerator):
    """The generator of `generator.type=dynamic_memory`.

    A new generator's convolution kernels are uninitialized: call `initialize_weights` or load a state dict.
    """

    def __init__(self, config: GeneratorConfig, text_dim: int) -> None:
        super().__init__(config)
        refined_channels = config.refined_widths or (config.width, config.width)
        stage_channels = [config.width, *refined_channels]
        self.conditioning_augmentation = ConditioningAugmentation(text_dim, config.condition_dim)
        self.initial_stage = InitialStage(config, text_dim)
        self.refinement_stages = nn.ModuleList()
        for index, (in_channels, out_channels) in enumerate(pairwise(stage_channels)):
            resolution = config.stage_resolutions[index]
            self.refinement_stages.append(RefinementStage(config, text_dim, in_channels, out_channels, resolution))
        self.to_rgb = nn.ModuleList(nn.Conv2d(channels, 3, 3, padding=1, bias=False) for channels in stage_channels)
        self.detail_block = None
        if config.detail_width:
            self.detail_block = DetailBlock(config, stage_channels[-1], config.detail_width)

    def forward(
        self, condition: Tensor, text: TextEmbeddings, noise: Tensor, all_stages: bool = True
    ) -> GeneratorOutput:
        condition_noise = noise[:, : self.config.condition_dim]
        latent = noise[:, self.config.condition_dim :]
        condition_distribution = self.conditioning_augmentation(condition)
        conditioned_latent = torch.cat([condition_distribution.sample(condition_noise), latent], 1)

        features = self.initial_stage(conditioned_latent, text)
        stage_features = [features]
        attention = []
        gates = []
        for stage in self.refinement_stages:
            features, memory_output = stage(features, conditioned_latent, text)
            stage_features.append(features)
            attention.append(memory_output.attention)
            gates.append(memory_output.gates)

        stage_indices = range(STAGE_COUNT) if all_stages else [STAGE_COUNT - 1]
        with recompute_marked_tensors(features):
            images = [self.to_rgb[index](stage_features[index]).float() for index in stage_indices]
            if self.detail_block is not None:
                images[-1] = self.detail_block(images[-1], features, conditioned_latent)
        return GeneratorOutput([image.tanh() for image in images], attention, gates, condition_distribution)

    def initialize_weights(self) -> None:
        """Draw DM-GAN's initial weights. Plugins' blocks, and layers that a subclass adds, keep their own."""
        modules: list[nn.Module] = [self.conditioning_augmentation, self.initial_stage]
        for stage in self.refinement_stages:
            modules += [child for child in stage.children() if child is not stage.extra_blocks]
        for module in [*modules, self.to_rgb]:
            initialize_weights(module)
        for module in self.modules():
            if isinstance(module, LayoutBlock):
                module.initialize_near_identity()
        if self.detail_block is not None:
            initialize_weights(self.detail_block)
            nn.init.zeros_(self.detail_block.to_rgb.weight)

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """Set gradient checkpointing in the refinement stages, which hold nearly all of the activation memory."""
        for module in self.modules():
            if isinstance(module, RefinementStage):
                module.gradient_checkpointing = enabled
