"""A ResNet in plain torch under timm's tensor names, to check the importer against."""

import torch
from torch import nn

from core.nn import RESNETS
from tests.reference import fill

CLASSES = 7


def conv(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride, bottleneck):
        super().__init__()
        if bottleneck:
            hidden = outputs // 4
            convs = [conv(inputs, hidden, 1), conv(hidden, hidden, 3, stride), conv(hidden, outputs, 1)]
        else:
            convs = [conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)]
        self.depth = len(convs)
        for number, layer in enumerate(convs, 1):
            self.add_module(f"conv{number}", layer)
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer.out_channels))
        self.downsample = nn.Identity()
        if inputs != outputs:
            self.downsample = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        branch = self.bn1(self.conv1(x))
        for number in range(2, self.depth + 1):
            branch = self.get_submodule(f"conv{number}")(branch.relu())
            branch = self.get_submodule(f"bn{number}")(branch)
        return (self.downsample(x) + branch).relu()


def timm_resnet(name):
    """Synthetic weights, and the network that has them, in evaluation mode."""
    layout = RESNETS[name]
    network = nn.Sequential()
    width = 64
    with torch.device("meta"):
        network.add_module("conv1", conv(3, width, 7, stride=2))
        network.add_module("bn1", nn.BatchNorm2d(width))
        network.add_module("relu", nn.ReLU())
        network.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
        for stage, (outputs, depth) in enumerate(zip(layout.widths, layout.depths, strict=True)):
            blocks = nn.Sequential()
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(Block(width, outputs, stride, layout.bottleneck))
                width = outputs
            network.add_module(f"layer{stage + 1}", blocks)
        network.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
        network.add_module("fc", nn.Linear(width, CLASSES))
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    tensors = {key: torch.from_numpy(value) for key, value in fill.state_dict(shapes, 0).items()}
    network.load_state_dict(tensors, assign=True)
    # Older files lack these counters.
    tensors = {key: tensor for key, tensor in tensors.items() if "num_batches_tracked" not in key}
    return tensors, network.eval().requires_grad_(False)
