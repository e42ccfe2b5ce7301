"""Finding the `TreeEnsemble` of the model that a user passes."""

from sklearn.exceptions import NotFittedError

from gpuensemble.aliases import EstimatorLike
from gpuensemble.model.ensemble import TreeEnsemble


def ensemble_of(model: EstimatorLike) -> TreeEnsemble:
    kind = type(model)
    if not hasattr(kind, "tree_ensemble_"):
        raise TypeError(
            "model must be one of gpuensemble's boosters, forests, trees, or bagging or AdaBoost "
            f"over its trees; got {kind.__module__}.{kind.__name__}. Of a stack, a pipeline or a "
            "search, pass the fitted estimators inside."
        )
    try:
        return model.tree_ensemble_
    except NotFittedError:
        raise
    except AttributeError as error:
        raise TypeError(f"{error} The functions of sklearn.inspection take any model.") from None
