"""Growing trees: the level-wise loop, sampling, target statistics and pruning."""
