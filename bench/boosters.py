"""gpuensemble and its peers at equal settings, each on all cores."""

from importlib.util import find_spec

RATE = 0.1


def rate_for(n_classes, hessian_factor):
    """The rate that steps as far as XGBoost's, whose multiclass Hessian is 2p(1 - p)."""
    return RATE * hessian_factor / 2 if n_classes > 2 else RATE


def ours(n_classes, rounds, depth, device):
    import gpuensemble as library

    kind = library.GradientBoostingClassifier if n_classes else library.GradientBoostingRegressor
    return kind(n_estimators=rounds, learning_rate=RATE, max_depth=depth, device=device)


def xgboost(n_classes, rounds, depth, device):
    import xgboost as library

    kind = library.XGBClassifier if n_classes else library.XGBRegressor
    return kind(n_estimators=rounds, learning_rate=RATE, max_depth=depth, device=device)


def bonsai(n_classes, rounds, depth, device):
    import bonsai as library

    kind = library.BonsaiClassifier if n_classes else library.BonsaiRegressor
    return kind(
        n_iters=rounds,
        learning_rate=rate_for(n_classes, 1),
        max_depth=depth,
        grower="depthwise",
        device=device,
        params={"tree.min_data_in_leaf": 1},
    )


def hessboost(n_classes, rounds, depth, device):
    from hessboost.sklearn import HessboostClassifier, HessboostRegressor

    kind = HessboostClassifier if n_classes else HessboostRegressor
    return kind(n_estimators=rounds, learning_rate=RATE, max_depth=depth)


def lightgbm(n_classes, rounds, depth, device, quantised=False):
    import lightgbm as library

    kind = library.LGBMClassifier if n_classes else library.LGBMRegressor
    return kind(
        n_estimators=rounds,
        learning_rate=rate_for(n_classes, n_classes / max(n_classes - 1, 1)),
        max_depth=depth,
        num_leaves=2**depth,
        min_child_samples=1,
        min_child_weight=1.0,
        reg_lambda=1.0,
        use_quantized_grad=quantised,
        verbose=-1,
    )


def scikit_learn(n_classes, rounds, depth, device):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    return kind(
        max_iter=rounds,
        learning_rate=rate_for(n_classes, 1),
        max_depth=depth,
        max_leaf_nodes=None,
        min_samples_leaf=1,
        l2_regularization=1.0,
        early_stopping=False,
    )


# name: (module, whether its wheel runs on CUDA, maker)
BOOSTERS = {
    "gpuensemble": ("gpuensemble", True, ours),
    "bonsai": ("bonsai", True, bonsai),
    "hessboost": ("hessboost", False, hessboost),
    "xgboost": ("xgboost", True, xgboost),
    "lightgbm": ("lightgbm", False, lightgbm),
    "lightgbm-quantised": ("lightgbm", False, lambda *args: lightgbm(*args, quantised=True)),
    "scikit-learn": ("sklearn", False, scikit_learn),
}


def installed(device):
    return [
        name
        for name, (module, has_cuda, _) in BOOSTERS.items()
        if find_spec(module) and (has_cuda or device == "cpu")
    ]


def make(name, n_classes, rounds, depth, device):
    return BOOSTERS[name][2](n_classes, rounds, depth, device)
