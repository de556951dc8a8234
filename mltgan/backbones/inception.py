"""InceptionV3 (Szegedy et al. 2016), the backbone of the DAMSM image encoder, FID and IS."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from mltgan.backbones.base import Backbone, BackboneFeatures, build_frozen_network
from mltgan.backbones.pretrained_weights import INCEPTION
from mltgan.backbones.state_dicts import StateDict
from mltgan.layers.average_pooling import apply_padded_avg_pool
from mltgan.layers.conv_relu import apply_conv_relu
from mltgan.layers.saved_tensors import save_only_signs
from mltgan.layers.sparse_winograd import FrozenWinogradConv2d


def build_torchvision_inception() -> nn.Module:
    """Return torchvision's InceptionV3 architecture, without its classifiers."""
    import torchvision  # The import takes two seconds, and sampling does not need it.

    network = torchvision.models.inception_v3(aux_logits=False, init_weights=False)
    network.fc = nn.Identity()
    return network


def build_pytorch_fid_inception() -> nn.Module:
    """Return the architecture of TensorFlow's 2015 Inception, which pools differently from torchvision's.

    It is assembled here from pytorch-fid's blocks, because that package's own builder always downloads its weights.
    """
    from pytorch_fid import inception as pytorch_fid

    network = build_torchvision_inception()
    network.Mixed_5b = pytorch_fid.FIDInceptionA(192, pool_features=32)
    network.Mixed_5c = pytorch_fid.FIDInceptionA(256, pool_features=64)
    network.Mixed_5d = pytorch_fid.FIDInceptionA(288, pool_features=64)
    network.Mixed_6b = pytorch_fid.FIDInceptionC(768, channels_7x7=128)
    network.Mixed_6c = pytorch_fid.FIDInceptionC(768, channels_7x7=160)
    network.Mixed_6d = pytorch_fid.FIDInceptionC(768, channels_7x7=160)
    network.Mixed_6e = pytorch_fid.FIDInceptionC(768, channels_7x7=192)
    network.Mixed_7b = pytorch_fid.FIDInceptionE_1(1280)
    network.Mixed_7c = pytorch_fid.FIDInceptionE_2(2048)
    return network


def move_avg_pool_after_conv(block: nn.Module) -> fx.GraphModule:
    """Rewrite a frozen Inception block with torch.fx, so that its average pooling follows the 1x1 convolution.

    The two operations commute, and the convolution's output has a fraction of the channels. A block without average
    pooling computes what it did before.

    The rewrite also substitutes `apply_padded_avg_pool`, which avoids a suspected fault in the CUDA gradient. That
    is the reason for the rewrite: torchvision calls the pooling as a function, and after the move, the explicit padding
    copies only the narrow tensor. The move alone does not speed up a float32 CPU.
    """
    traced = fx.symbolic_trace(block)
    graph = traced.graph
    pool_nodes = graph.find_nodes(op="call_function", target=functional.avg_pool2d)
    if not pool_nodes:
        return traced
    (pool_node,) = pool_nodes
    (conv_node,) = pool_node.users

    # The bias is added after the pooling, because averages at the border include zero padding.
    conv = traced.get_submodule(str(conv_node.target))
    bias = conv.get_parameter("bias")[:, None, None]
    traced.register_parameter("bias", nn.Parameter(bias, requires_grad=False))
    conv.register_parameter("bias", None)

    # pytorch-fid's blocks exclude the padding from their averages, and are never differentiated.
    includes_padding = pool_node.kwargs.get("count_include_pad", True)
    pool_function = apply_padded_avg_pool if includes_padding else functional.avg_pool2d
    with graph.inserting_before(conv_node.next):
        new_pool_node = graph.call_function(pool_function, kwargs=pool_node.kwargs)
        add_bias_node = graph.call_function(torch.add, (new_pool_node, graph.get_attr("bias")))
    conv_node.replace_all_uses_with(add_bias_node)
    conv_node.args = pool_node.args
    new_pool_node.args = (conv_node,)
    graph.erase_node(pool_node)
    traced.recompile()
    return traced


def fuse_conv_relus(block: fx.GraphModule) -> fx.GraphModule:
    """Replace each convolution, folded BatchNorm and ReLU of `block` with `apply_conv_relu`, in place."""
    graph = block.graph
    for relu_node in graph.find_nodes(op="call_function", target=functional.relu):
        (norm_node,) = relu_node.all_input_nodes
        (conv_node,) = norm_node.all_input_nodes
        if conv_node.op != "call_module":  # The average pooling is between them.
            continue
        with graph.inserting_before(relu_node):
            fused_node = graph.call_function(apply_conv_relu, (graph.get_attr(str(conv_node.target)), *conv_node.args))
        relu_node.replace_all_uses_with(fused_node)
        for node in (relu_node, norm_node, conv_node):
            graph.erase_node(node)
    block.recompile()
    return block


def substitute_winograd_convs(network: nn.Module) -> None:
    """Replace the spatial convolutions with stride 1, which have 70% of the multiplications, in place."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and module.stride == (1, 1) and module.kernel_size != (1, 1):
            network.set_submodule(name, FrozenWinogradConv2d(module))


class Inception(Backbone):
    """A frozen InceptionV3 without its classifier. Its weights expect pixels in [-1, 1], so it does not normalize.

    Args:
        image_size: The input resolution. The weights were trained at 299.
        state_dict: Weights with torchvision's keys, or None for fixed random ones.
        build_network: Constructs the architecture.
    """

    region_channels = 768
    pooled_channels = 2048

    def __init__(
        self,
        image_size: int,
        state_dict: Mapping[str, Tensor] | None,
        build_network: Callable[[], nn.Module] = build_torchvision_inception,
    ) -> None:
        super().__init__(image_size)
        network = build_frozen_network(build_network, state_dict)
        block_names = [name for name, _ in network.named_children()]
        blocks = [fuse_conv_relus(move_avg_pool_after_conv(block)) for block in network.children()]
        region_end = block_names.index("Mixed_6e") + 1
        pooled_end = block_names.index("Mixed_7c") + 1
        self.region_blocks = nn.Sequential(*blocks[:region_end])
        self.final_blocks = nn.Sequential(*blocks[region_end:pooled_end])
        substitute_winograd_convs(self)

    @classmethod
    def load_pretrained_weights(cls) -> StateDict:
        """Return torchvision's ImageNet weights."""
        return INCEPTION.load()

    def forward(self, images: Tensor) -> BackboneFeatures:
        """Return Mixed_6e's output ([batch, 768, 17, 17] at 299 pixels) and Mixed_7c's spatial mean [batch, 2048]."""
        images = self.preprocess(images)
        with save_only_signs(images):
            regions = self.region_blocks(images)
            pooled = self.final_blocks(regions).mean((2, 3))
        return BackboneFeatures(regions, pooled)
