"""Tensors that depend only on their name and shape, so that test data need hold only the authors' outputs."""

import math
import zlib

import numpy as np
import torch


def seeded(name, shape):
    draws = np.random.RandomState(zlib.crc32(name.encode()))  # NumPy promises never to change this generator
    return torch.from_numpy(draws.standard_normal(tuple(shape))).float()


def seeded_weight(name, shape):
    if len(shape) > 1:
        return seeded(name, shape) / math.prod(shape[1:]) ** 0.5
    return seeded(name, shape) / 10 + name.endswith("weight")
