"""What a loss needs to know of a category: its gradients where boosting starts."""

from functools import partial

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.losses import MIN_CURVATURE
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.boosting.model import start_scores
from gpuensemble.boosting.rows import Rows, of_output
from gpuensemble.data.categories.responses import Response, Responses, clipped, ranked
from gpuensemble.objectives.custom import GivenLoss
from gpuensemble.objectives.losses import BinaryLogLoss, BoostingLoss, Deviance, SquaredError
from gpuensemble.objectives.outliers import residuals


def responses_of(backend: Backend, loss: BoostingLoss, rows: Rows) -> Responses:
    if isinstance(loss, GivenLoss) and loss.link is not None:
        loss = loss.link
    outputs = range(loss.n_outputs)
    if isinstance(loss, BinaryLogLoss):
        probabilities = loss.predict(backend, _start(backend, loss, rows))
        return [partial(_of_class, backend, loss, rows, probabilities, k) for k in outputs]
    if isinstance(loss, Deviance):
        raw = _start(backend, loss, rows)
        return [partial(_of_deviance, backend, loss.power, rows, raw, k) for k in outputs]
    if isinstance(loss, SquaredError):
        return [lambda k=k: clipped(backend, residuals(rows, k), rows.weights) for k in outputs]
    if isinstance(loss, GivenLoss) and rows.offset is not None:
        return [partial(_of_custom, backend, loss, rows, k) for k in outputs]
    # The gradient of a robust loss is the same for all categories that lie far on one side.
    targets = range(rows.target.shape[0])
    return [partial(_of_ranks, backend, rows, k, spread) for k in targets for spread in (0, 1)]


def _start(backend: Backend, loss: BoostingLoss, rows: Rows) -> Array:
    """The raw scores before the first tree: of one row, unless there is an offset."""
    n_rows = 1 if rows.offset is None else rows.n_rows
    return start_scores(backend, loss.start(backend, rows).baseline, n_rows, rows.offset)


def _of_class(
    backend: Backend, loss: BoostingLoss, rows: Rows, probabilities: Array, output: int
) -> Response:
    xp, target = backend.xp, of_output(rows.target, output)
    target = to_float(target == output if loss.is_softmax else target)
    p = xp.broadcast_to(probabilities[output, :], target.shape)
    return Response(target - p, xp.maximum(p * (1.0 - p), MIN_CURVATURE))


def _of_deviance(backend: Backend, power: float, rows: Rows, raw: Array, output: int) -> Response:
    """With the expected Hessian, so that a step is the category's rate less 1."""
    target, own = of_output(rows.target, output), raw[output, :]
    factor, expected = (backend.map(exp, (k - power) * own) for k in (1.0, 2.0))
    return Response(target * factor - expected, backend.xp.broadcast_to(expected, target.shape))


def _of_custom(backend: Backend, loss: GivenLoss, rows: Rows, output: int) -> Response:
    at = loss.target(backend, rows), _start(backend, loss, rows)
    gradient, hessian = (
        loss.call(backend, name, *at)[output, :] for name in ("gradient", "hessian")
    )
    return Response(-gradient, backend.xp.maximum(hessian, MIN_CURVATURE))


def _of_ranks(backend: Backend, rows: Rows, output: int, is_spread: int) -> Response:
    """Of the location, or of the spread about the median."""
    ranks = ranked(backend, residuals(rows, output), rows.weights)
    return ranks._replace(residual=ranks.residual * ranks.residual) if is_spread else ranks
