from gpuensemble.model.trees import Leaves, Trees, averaged_nodes  # noqa: F401

ForestTable = Trees
