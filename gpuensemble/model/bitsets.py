from gpuensemble.model.structure import bitset_splits, unpack_bitsets, with_bitsets

set_splits, as_flags, with_sets = bitset_splits, unpack_bitsets, with_bitsets
