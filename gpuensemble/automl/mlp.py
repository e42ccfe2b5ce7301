"""Training a multilayer perceptron: AdamW on one cycle, keeping the best step on held-out rows.

As in Holzmüller's RealMLP, each input has a factor of its own that learns faster than the weights.
"""

import math
from collections.abc import Callable
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from gpuensemble.automl.network import Layer, forward, logistic, mean_loss, relu, softmax

BATCH_ROWS, LEAST_BATCH_ROWS = 256, 32
MOMENTUM, SQUARE_MOMENTUM, WARM_UP, FACTOR_RATE = 0.9, 0.97, 0.1, 6.0
N_LOOKS = 25  # at the held-out rows
DECAY_ROWS = 2_000  # the table size for which `decay` is given; smaller ones get more
N_MASKS = 2_048  # rows of dropout masks, drawn once


class MlpSettings(NamedTuple):
    hidden: tuple[int, ...] = (128, 64)
    activation: str = "relu"
    learning_rate: float = 0.015
    decay: float = 0.1
    dropout: float = 0.1
    n_ramps: int = 6
    epochs: int = 30
    least_steps: int = 400
    most_steps: int = 1_500


class Batch(NamedTuple):
    inputs: np.ndarray  # float32
    target: np.ndarray  # standardised values, or class indices
    weights: np.ndarray  # with a mean of 1


class Parameters:
    """The inputs' factors and the layers, as views of one vector, so that a step is a few calls."""

    def __init__(self, sizes: list[int]) -> None:
        shapes = [(sizes[0],), *(shape for a, b in pairwise(sizes) for shape in ((a, b), (b,)))]
        ends = np.cumsum(list(map(math.prod, shapes)))
        self.flat = np.zeros(ends[-1], np.float32)
        self.factors, *rest = map(np.reshape, np.split(self.flat, ends[:-1]), shapes)
        self.layers = list(zip(rest[::2], rest[1::2], strict=True))

    def folded(self) -> list[Layer]:
        """A copy of the layers, of which the first takes in the factors."""
        (first, biases), *rest = (
            (weights.copy(), biases.copy()) for weights, biases in self.layers
        )
        return [(first * self.factors[:, None], biases), *rest]


def train_mlp(
    train: Batch,
    held_out: Batch | None,
    n_classes: int,
    settings: MlpSettings,
    time_used: Callable[[], float],
    seed: int,
) -> list[Layer]:
    """`time_used` is a fraction. Where it runs ahead of the steps, the cycle follows it instead."""
    rng, (n_rows, n_inputs) = np.random.default_rng(seed), train.inputs.shape
    size = min(BATCH_ROWS, max(LEAST_BATCH_ROWS, n_rows // 8), n_rows)
    n_steps = min(max(settings.epochs * n_rows // size, settings.least_steps), settings.most_steps)
    sizes = [n_inputs, *settings.hidden, n_classes or 1]
    values, gradients, rates, decays = (Parameters(sizes) for _ in range(4))
    values.factors[:], rates.flat[:], rates.factors[:] = 1.0, 1.0, FACTOR_RATE
    decays.flat[:] = settings.decay * math.sqrt(DECAY_ROWS / max(n_rows, DECAY_ROWS / 20))
    for (weights, _), (_, of_biases) in zip(values.layers, decays.layers, strict=True):
        weights[:] = rng.normal(size=weights.shape) / math.sqrt(len(weights) or 1)
        of_biases[:] = 0.0
    values.layers[-1][0][:] *= 0.1
    target = train.target[:, None]
    target = (target == range(n_classes) if n_classes else target).astype(np.float32)
    if n_classes:
        values.layers[-1][1][:] = np.log(train.weights @ target / n_rows + 1e-6)
    is_kept = rng.random((N_MASKS + size, max(settings.hidden)), np.float32) >= settings.dropout
    masks = is_kept / np.float32(1 - settings.dropout)
    shares = (train.weights[:, None] / size).astype(np.float32)

    mean, square, step = np.zeros((3, len(values.flat)), np.float32)
    best, lowest, n_looks = values.folded(), math.inf, 0
    order, g = np.zeros(0, np.intp), gradients.flat
    for number in count(1):
        if len(order) < size:
            order = rng.permutation(n_rows)
        rows, order = order[:size], order[size:]
        mask = masks[rng.integers(N_MASKS) :][:size] if settings.dropout else None
        batch = Batch(train.inputs[rows], target[rows], shares[rows])
        _backpropagate(values, gradients, batch, n_classes > 0, settings.activation, mask)
        done = min(max(number / n_steps, time_used()), 1.0)
        rate = settings.learning_rate * min(done / WARM_UP, (1.01 - done) / (1 - WARM_UP))
        mean *= MOMENTUM
        mean += g
        square *= SQUARE_MOMENTUM
        square += np.square(g, out=g)
        square += 1e-18  # or those of dead units would decay into slow subnormal numbers
        mean += 1e-30
        np.divide(mean, np.sqrt(square, out=step), out=step)
        step *= rates.flat
        step *= rate * _debiasing(MOMENTUM, number) / math.sqrt(_debiasing(SQUARE_MOMENTUM, number))
        values.flat -= step
        values.flat -= np.multiply(np.multiply(decays.flat, rate, out=step), values.flat, out=step)
        if done * N_LOOKS >= n_looks + 1:
            n_looks, layers, loss = int(done * N_LOOKS), values.folded(), -done
            if held_out is not None:
                loss = mean_loss(
                    forward(held_out.inputs, layers, settings.activation), *held_out[1:]
                )
            if loss < lowest:
                best, lowest = layers, loss
        if done == 1.0:
            break
    return best


def _debiasing(momentum: float, n_steps: int) -> float:
    """What turns a decaying sum of that many terms into their mean."""
    return (1 - momentum) / (1 - momentum**n_steps)


def _backpropagate(
    values: Parameters,
    gradients: Parameters,
    batch: Batch,
    has_classes: bool,
    activation: str,
    mask: np.ndarray | None,
) -> None:
    outputs, slopes = [batch.inputs * values.factors], []
    for weights, biases in values.layers[:-1]:
        z = outputs[-1] @ weights
        z += biases
        if activation == "relu":
            slope = z > 0.0
            output = relu(z)
        else:
            gate = logistic(z)
            output = z * gate
            slope = gate + output * (1.0 - gate)
        if mask is not None:
            output *= mask[:, : z.shape[1]]
            slope = slope * mask[:, : z.shape[1]]
        outputs.append(output)
        slopes.append(slope)
    scores = forward(outputs[-1], values.layers[-1:], activation)
    errors = ((softmax(scores) if has_classes else scores) - batch.target) * batch.weights
    for (weights, _), (of_weights, of_biases) in zip(
        values.layers[::-1], gradients.layers[::-1], strict=True
    ):
        np.matmul(outputs.pop().T, errors, out=of_weights)
        errors.sum(axis=0, out=of_biases)
        if slopes:
            errors = errors.dot(weights.T)
            errors *= slopes.pop()
    # An input's factor and its row of the first weights have gradients in proportion.
    first, of_first = values.layers[0][0], gradients.layers[0][0]
    factors = np.where(values.factors == 0.0, np.inf, values.factors)
    gradients.factors[:] = np.einsum("ij,ij->i", first, of_first) / factors
