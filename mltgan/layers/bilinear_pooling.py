"""Multimodal pooling: MFB, MCB and their baselines (sum, product, concatenation)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

POOLING_DROPOUT = 0.1


def signed_sqrt(values: Tensor) -> Tensor:
    """Return sign(x) sqrt(|x|), smoothed so that the gradient at 0 is finite."""
    return values * (values.abs() + 1e-6).rsqrt()


def apply_power_l2_norm(values: Tensor, use_signed_sqrt: bool = True) -> Tensor:
    """Apply power normalization (the signed square root) if enabled, then L2 normalization over the last dimension."""
    return functional.normalize(signed_sqrt(values) if use_signed_sqrt else values, dim=-1)


class ScaledLinear(nn.Linear):
    """A linear layer that Adam trains at `lr_multiplier` times the learning rate, as in StyleGAN's mapping network.

    The parameters are stored divided by `lr_multiplier`, and the output is multiplied by it.
    """

    def __init__(self, input_dim: int, output_dim: int, lr_multiplier: float) -> None:
        super().__init__(input_dim, output_dim)
        self.lr_multiplier = lr_multiplier
        for parameter in self.parameters():
            parameter.detach().div_(lr_multiplier)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.lr_multiplier * super().forward(inputs)


class Pooling(nn.Module):
    """Maps [..., input_dims[0]] and [..., input_dims[1]] to [..., output_dim] with unit L2 norm.

    The leading dimensions of the two inputs broadcast.
    """

    output_dim: int


class FactorizedBilinearPooling(Pooling):
    """Multimodal factorized bilinear pooling (MFB, Yu et al. 2017): a bilinear product of rank `factor`."""

    def __init__(
        self,
        input_dims: tuple[int, int],
        output_dim: int,
        factor: int,
        lr_multiplier: float = 1,
        use_signed_sqrt: bool = True,
    ) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.factor = factor
        self.use_signed_sqrt = use_signed_sqrt
        self.first_projection = ScaledLinear(input_dims[0], factor * output_dim, lr_multiplier)
        self.second_projection = ScaledLinear(input_dims[1], factor * output_dim, lr_multiplier)
        self.dropout = nn.Dropout(POOLING_DROPOUT)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        product = self.dropout(self.first_projection(first) * self.second_projection(second))
        pooled = product.unflatten(-1, (-1, self.factor)).sum(-1)
        return apply_power_l2_norm(pooled, self.use_signed_sqrt)


class CountSketch(nn.Module):
    """Count sketch: adds each input value, with a fixed random sign, to a fixed random one of `output_dim` bins."""

    bins: Tensor
    signs: Tensor

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.register_buffer("bins", torch.randint(output_dim, (input_dim,)))
        self.register_buffer("signs", 2.0 * torch.randint(2, (input_dim,)) - 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [..., input_dim] to float32 [..., output_dim]."""
        signed_inputs = inputs.float() * self.signs
        sketch = signed_inputs.new_zeros(*signed_inputs.shape[:-1], self.output_dim)
        return sketch.scatter_add(-1, self.bins.expand_as(signed_inputs), signed_inputs)


class CompactBilinearPooling(Pooling):
    """Multimodal compact bilinear pooling (MCB, Fukui et al. 2016, algorithm 1)."""

    def __init__(self, input_dims: tuple[int, int], output_dim: int, use_signed_sqrt: bool = True) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.use_signed_sqrt = use_signed_sqrt
        self.first_sketch = CountSketch(input_dims[0], output_dim)
        self.second_sketch = CountSketch(input_dims[1], output_dim)

    def sketch_outer_product(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the count sketch of the outer product, which is the circular convolution of the two sketches."""
        spectrum = torch.fft.rfft(self.first_sketch(first)) * torch.fft.rfft(self.second_sketch(second))
        return torch.fft.irfft(spectrum, self.output_dim)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return apply_power_l2_norm(self.sketch_outer_product(first, second), self.use_signed_sqrt)


class ElementwisePooling(Pooling):
    """An elementwise sum or product. If the dimensions differ, the first input is projected to the second's."""

    def __init__(
        self, input_dims: tuple[int, int], operation: Callable[[Tensor, Tensor], Tensor], lr_multiplier: float = 1
    ) -> None:
        super().__init__()
        first_dim, second_dim = input_dims
        self.output_dim = second_dim
        self.operation = operation
        self.projection = nn.Identity() if first_dim == second_dim else ScaledLinear(*input_dims, lr_multiplier)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return apply_power_l2_norm(self.operation(self.projection(first), second))


class ConcatenationPooling(Pooling):
    """The concatenation of the two inputs."""

    def __init__(self, input_dims: tuple[int, int]) -> None:
        super().__init__()
        self.output_dim = sum(input_dims)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        leading_shape = torch.broadcast_shapes(first.shape[:-1], second.shape[:-1])
        concatenated = torch.cat([first.expand(*leading_shape, -1), second.expand(*leading_shape, -1)], -1)
        return apply_power_l2_norm(concatenated)
