"""The primitives of survival analysis, by whole arrays."""

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.survival import (
    CHUNK,
    CoxTerms,
    IntervalLoss,
    RiskSets,
    Terms,
    relative_risk,
    strides,
)


def accumulate(backend: Backend, x: Array) -> None:
    """The chunks of a pass go side by side."""

    def add(stride: int, place: int, source: int) -> None:
        """To each chunk's entry at that place, add the one at `source`."""
        begin, step = (place + 1) * stride - 1, CHUNK * stride
        if begin < x.shape[0]:
            x[begin::step] += x[(source + 1) * stride - 1 :: step][: x[begin::step].shape[0]]

    for stride in strides(x.shape[0]):
        for place in range(1, CHUNK):
            add(stride, place, place - 1)
    for stride in reversed(strides(x.shape[0])):
        for place in range(CHUNK, 2 * CHUNK - 1):
            add(stride, place, CHUNK - 1)


def cox_terms(backend: Backend, sets: RiskSets, raw: Array) -> CoxTerms:
    def accumulated(x: Array) -> Array:
        backend.accumulate(x)
        return x

    xp, scores = backend.xp, raw[0, :] - backend.xp.max(raw)
    risks = backend.map(relative_risk, scores)
    sums = xp.take(accumulated(xp.take(risks, sets.order) * sets.weights), sets.ends)
    hazards = accumulated(xp.concat([xp.zeros_like(scores[:1]), sets.n_events / sums]))
    of_sets = accumulated(backend.map(log, sums) * sets.n_events)[-1:]
    loss = of_sets - accumulated(scores * sets.event_weights)[-1:]
    return CoxTerms(risks * xp.take(hazards, sets.n_passed), hazards, loss)


def interval_terms(backend: Backend, loss: IntervalLoss, raw: Array, out: Terms) -> None:
    terms = loss.rule(loss.errors, raw, loss.lower, loss.upper, loss.scale)
    out.value[...], out.gradient[...], out.hessian[...] = terms


def dominance_sums(
    backend: Backend, ranks: Array, weights: Array, stops: Array, bounds: Array
) -> Array:
    """A wavelet matrix: the items are partitioned by each bit in turn, and each range follows."""
    xp = backend.xp
    starts, sums = xp.zeros_like(stops), xp.zeros_like(stops)
    for bit in reversed(range(ranks.shape[0].bit_length())):
        is_set, passes = (ranks >> bit) & 1, (bounds >> bit) & 1 == 1
        n_clear = xp.cumulative_sum(1 - is_set, include_initial=True)
        clear = xp.cumulative_sum((1 - is_set) * weights, include_initial=True)
        sums += xp.where(passes, xp.take(clear, stops) - xp.take(clear, starts), 0)
        moved = ((end, xp.take(n_clear, end)) for end in (starts, stops))
        starts, stops = [xp.where(passes, n_clear[-1] + end - own, own) for end, own in moved]
        order = xp.argsort(xp.astype(is_set, xp.int8), stable=True)
        ranks, weights = xp.take(ranks, order), xp.take(weights, order)
    return sums
