"""Growing boosted trees on the CPU.

Columns are scanned in *feature groups* of LANES, one to a SIMD lane, and are summed in *feature
blocks* of up to MAX_GROUPS groups, whose histograms just about fit in the first-level cache.
"""
