"""Models of XGBoost, LightGBM and scikit-learn, as estimators of ours. See docs/importing.md."""

from numbers import Real

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid

__all__ = ["import_model"]


def import_model(
    model_or_path: object, *, rounds: str = "auto", missing: float | None = None
) -> EstimatorLike:
    """Convert a model of XGBoost, LightGBM or scikit-learn to an estimator that predicts the same.

    Reading a file needs none of those libraries, and runs no code. A damaged or unsupported model
    gets a ValueError that says what is wrong.

    Parameters
    ----------
    model_or_path : estimator, Booster, path, str, bytes or file object
        A fitted model of one of those libraries. Or a file, or its contents: XGBoost's JSON or
        UBJSON, or LightGBM's text.
    rounds : {"auto", "best", "all"}, default="auto"
        The rounds to keep after early stopping. "auto" takes those that the original's `predict`
        uses: all for XGBoost's `Booster` and its files, and otherwise the best.
    missing : float, default=None
        For XGBoost, a value that counts as missing beside NaN. Its files and its `Booster` do not
        record that. None takes the `missing` of its scikit-learn estimators.

    Returns
    -------
    model : estimator
        A fitted estimator of gpuensemble, with the original's feature names and classes.

    Examples
    --------
    >>> from sklearn.ensemble import GradientBoostingRegressor
    >>> from gpuensemble import import_model
    >>> original = GradientBoostingRegressor().fit([[0], [1]], [1, 3])
    >>> import_model(original).predict([[0], [1]]).round(2).tolist()
    [1.0, 3.0]
    """
    from gpuensemble.importing.sources import convert

    valid.check_argument("rounds", rounds, valid.one_of("auto", "best", "all"))
    is_number = valid.Valid("a number", lambda x: isinstance(x, Real) and type(x) is not bool)
    valid.check_argument("missing", missing, is_number | valid.NONE)
    return convert(model_or_path, rounds, missing)
