"""The paper's network."""

from torch import Tensor, nn

from core.nn import Linear

SIDE = 14


class Perceptron(nn.Module):
    """uint8 images [B, 2, 14, 14] → logits [B], through two hidden layers. `grey` adds the two channels."""

    def __init__(self, width: int, grey: bool) -> None:
        super().__init__()
        self.grey = grey
        channels = 1 if grey else 2
        self.layers = nn.Sequential(
            Linear(channels * SIDE * SIDE, width),
            nn.ReLU(inplace=True),
            Linear(width, width),
            nn.ReLU(inplace=True),
            Linear(width, 1),
        )
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.parameters()).dtype
        pixels = images.flatten(2).to(dtype) / 255
        inputs = pixels.sum(1) if self.grey else pixels.flatten(1)
        return self.layers(inputs)[:, 0]
