"""Where a column is cut into bins: exact weighted quantiles, in integers.

Take a column's distinct values in order, each with the total weight of its rows. If there are at
most `n_bins`, cut after every one but the last. Otherwise cap the weights, so that one frequent
value cannot use up the quantiles: start with no value counted as heavy, and CAP_ROUNDS times set
the cap to `weight_cap` and call the values that reach it heavy. Then, for k from 1 to n_bins - 1,
cut after the first value whose cumulative capped weight reaches `quantile_weight`, unless that is
the last value or is cut already.
"""

from gpuensemble.aliases import Int

CAP_ROUNDS = 3
# A column's integer weights sum to less than 2**WEIGHT_BITS, so quantile_weight cannot overflow.
WEIGHT_BITS = 46


def weight_cap(light_weight: Int, n_heavy: Int, n_bins: Int) -> Int:
    """An even share of the light values' weight, once each heavy value has a bin."""
    n_left = n_bins - n_heavy
    return (light_weight + n_left - 1) // n_left


def quantile_weight(k: Int, total: Int, n_bins: Int) -> Int:
    """The cumulative weight at which the k-th bin is full."""
    return (k * total + n_bins - 1) // n_bins
