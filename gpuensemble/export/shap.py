"""Models as the dict of trees that `shap.TreeExplainer` takes."""

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.export.models import each_tree, exported, leaf_values


def to_shap(model: EstimatorLike) -> dict[str, object]:
    """Describe a model for `shap.TreeExplainer`, which knows only other libraries' classes.

    That explains the raw scores, as `inspection.shap_values` does, and takes X as `as_matrix`
    gives it. For a model with categories, use `inspection.TreeExplainer`.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, bagged trees, or an AdaBoost classifier of trees.

    Returns
    -------
    trees : dict
        To pass in the place of the model.

    Examples
    --------
    >>> shap.TreeExplainer(export.to_shap(model)).shap_values(X)  # doctest: +SKIP
    """
    ensemble, link = exported(model, raw=True), model.tree_ensemble_.link
    if ensemble.columns.encoding.categories:
        raise ValueError(
            "The model has categorical columns, and shap's dict of trees has only thresholds on "
            "numbers. Use gpuensemble.inspection.TreeExplainer in the place of shap's."
        )
    cover, trees = ensemble.trees.cover_and_gain()[0], []
    for own, nodes in each_tree(ensemble.trees.nodes):
        left = nodes.left_child
        right = left + ~nodes.is_leaf
        values, own_values = np.zeros((len(left), ensemble.n_outputs)), leaf_values(nodes)
        values[:, nodes.output[0] :][:, : own_values.shape[1]] = own_values
        trees.append(
            {
                "children_left": left,
                "children_right": right,
                "children_default": np.where(nodes.missing_left, left, right),
                "features": nodes.feature,
                "thresholds": nodes.threshold.copy(),
                "values": values * (ensemble.scale / ensemble.total_weight),
                "node_sample_weight": cover[own],
            }
        )
    # With this, shap can also explain a probability, against a background.
    is_log_odds = link.name == "sigmoid" and link.scale == 1.0
    is_probability = link.name == "identity" and bool(ensemble.columns.classes)
    output = "log_odds" if is_log_odds else "probability" if is_probability else "raw_value"
    return {"trees": trees, "base_offset": ensemble.baseline.copy(), "tree_output": output}
