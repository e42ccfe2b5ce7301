"""Growing boosted trees on CUDA.

Columns are summed in *feature blocks* of 32, one to a bank of shared memory, and are scanned in
*feature groups* of 8.
"""
