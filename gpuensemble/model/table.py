from gpuensemble.model.trees import Trees

TreeTable = Trees
