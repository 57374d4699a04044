"""I3D (Carreira and Zisserman 2017), whose Kinetics-400 logits are the features of FVD.

The usual copies are TorchScript, which runs code when loaded. This one takes a plain state dict, with its layers
named as in pytorch-i3d's conversion of DeepMind's weights.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Triple = tuple[int, int, int]


def pad_same(x: Tensor, kernel: Triple, stride: Triple) -> Tensor:
    """TensorFlow's SAME padding, which puts the odd one at the end."""
    totals = [max(0, k - 1 - (size - 1) % s) for size, k, s in zip(x.shape[2:], kernel, stride)]
    return F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.window = (kernel, kernel, kernel), (stride, stride, stride)
        self.conv3d = nn.Conv3d(inputs, outputs, kernel, stride, bias=False)
        self.bn = nn.BatchNorm3d(outputs, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv3d(pad_same(x, *self.window))).relu()


class Pool(nn.Module):
    def __init__(self, kernel: Triple, stride: Triple) -> None:
        super().__init__()
        self.window = kernel, stride

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool3d(pad_same(x, *self.window), *self.window)


class Mixed(nn.Module):
    def __init__(self, inputs: int, point: int, first: tuple[int, int], second: tuple[int, int], pooled: int) -> None:
        super().__init__()
        self.b0 = Unit(inputs, point)
        self.b1a, self.b1b = Unit(inputs, first[0]), Unit(*first, kernel=3)
        self.b2a, self.b2b = Unit(inputs, second[0]), Unit(*second, kernel=3)
        self.b3a, self.b3b = Pool((3, 3, 3), (1, 1, 1)), Unit(inputs, pooled)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(self.b3a(x))], dim=1)


class Logits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(1024, 400, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3d(F.avg_pool3d(x, (2, 7, 7), stride=1)).mean(dim=(2, 3, 4))


def i3d() -> nn.Module:
    """Maps [clips, 3, 16, 224, 224], from -1 to 1, to [clips, 400]."""
    layers = OrderedDict[str, nn.Module](
        Conv3d_1a_7x7=Unit(3, 64, kernel=7, stride=2),
        pool_2=Pool((1, 3, 3), (1, 2, 2)),
        Conv3d_2b_1x1=Unit(64, 64),
        Conv3d_2c_3x3=Unit(64, 192, kernel=3),
        pool_3=Pool((1, 3, 3), (1, 2, 2)),
        Mixed_3b=Mixed(192, 64, (96, 128), (16, 32), 32),
        Mixed_3c=Mixed(256, 128, (128, 192), (32, 96), 64),
        pool_4=Pool((3, 3, 3), (2, 2, 2)),
        Mixed_4b=Mixed(480, 192, (96, 208), (16, 48), 64),
        Mixed_4c=Mixed(512, 160, (112, 224), (24, 64), 64),
        Mixed_4d=Mixed(512, 128, (128, 256), (24, 64), 64),
        Mixed_4e=Mixed(512, 112, (144, 288), (32, 64), 64),
        Mixed_4f=Mixed(528, 256, (160, 320), (32, 128), 128),
        pool_5=Pool((2, 2, 2), (2, 2, 2)),
        Mixed_5b=Mixed(832, 256, (160, 320), (32, 128), 128),
        Mixed_5c=Mixed(832, 384, (192, 384), (48, 128), 128),
        logits=Logits(),
    )
    return nn.Sequential(layers)
