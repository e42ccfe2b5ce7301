"""Telling what a model, a path or the contents of a file are."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from gpuensemble.aliases import EstimatorLike
from gpuensemble.importing import lightgbm, xgboost
from gpuensemble.importing.boosters import Wrapper
from gpuensemble.importing.trees import UnsupportedError

_LIGHTGBM = re.compile(rb"\s*tree\r?\n")
_TO_JSON = "Load it in XGBoost 3.0 or older, and call save_model with a name that ends in .json."
# How other files begin, and what to do with them.
_OTHERS = {
    rb"\Z": "is empty.",
    rb"\x80[\x02-\x05]|c(copy_reg|xgboost|lightgbm|sklearn)": (
        "is a pickle, which could run any code. If you trust it, unpickle it and pass the model."
    ),
    rb"\x1f\x8b|PK\x03\x04|BZh|\xfd7zXZ|\x78[\x01\x5e\x9c\xda]": "is compressed. Unpack it first.",
    rb"binf|bs64|CONFIG-offset|.{100,300}(gbtree|gblinear|dart)": (
        f"has XGBoost's old binary format. {_TO_JSON}"
    ),
    rb"booster\[|\[\s*\{": "is a dump, which lacks the base score. Write it with save_model.",
    rb'.{8}\{"': "has the layout of gpuensemble's own files, which gpuensemble.load reads.",
    rb"": "is neither XGBoost's JSON or UBJSON nor LightGBM's text.",
}


def convert(source: EstimatorLike, rounds: str, missing: float | None) -> EstimatorLike:
    if isinstance(source, str) and not re.match(r'\s*(tree\r?\n|\{\s*")', source):
        source = Path(source)
    if isinstance(source, os.PathLike):
        path = os.fsdecode(source)
        return _read(Path(path).read_bytes(), f"The file {path!r}", rounds, missing)
    contents = source.read() if hasattr(source, "read") else source
    if isinstance(contents, str | bytes | bytearray | memoryview):
        data = contents.encode() if isinstance(contents, str) else bytes(contents)
        return _read(data, "The model", rounds, missing)

    kind = type(source)
    name = f"This {kind.__name__}"
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "gpuensemble" in libraries or not libraries & {"xgboost", "lightgbm", "sklearn"}:
        raise TypeError(
            "import_model takes a model of XGBoost, LightGBM or scikit-learn, or a model's file; "
            f"got {kind.__module__}.{kind.__name__}."
        )
    wrapper = None
    if isinstance(source, BaseEstimator):
        check_is_fitted(source)
        wrapper = Wrapper(source.classes_ if is_classifier(source) else None)
    if "xgboost" in libraries and (wrapper or hasattr(source, "save_raw")):
        booster = source.get_booster() if wrapper else source
        missing = getattr(source, "missing", None) if missing is None else missing
        return _read(bytes(booster.save_raw("ubj")), name, rounds, missing, wrapper)
    if "lightgbm" in libraries and (wrapper or "Booster" in {x.__name__ for x in kind.__mro__}):
        booster = source.booster_ if wrapper else source
        text = booster.model_to_string(num_iteration=-1 if rounds == "all" else None)
        return _read(text.encode(), name, rounds, missing, wrapper)

    from gpuensemble.importing import sklearn

    _refuse_missing(missing)
    convert_model = sklearn.converter_of(source)
    with _refusing(name):
        return convert_model(source)


def _read(
    data: bytes, name: str, rounds: str, missing: float | None, wrapper: Wrapper | None = None
) -> EstimatorLike:
    if _LIGHTGBM.match(data):
        _refuse_missing(missing)
        with _refusing(name):
            return lightgbm.read(data.decode(), wrapper)
    if re.match(rb'\s*\{(\s*"|[iUIlL#])', data):
        with _refusing(name):
            return xgboost.read(data, wrapper, rounds, missing)
    problem = next(text for start, text in _OTHERS.items() if re.match(start, data, re.DOTALL))
    raise ValueError(f"{name} {problem}")


def _refuse_missing(missing: float | None) -> None:
    if missing is not None:
        raise ValueError("missing applies only to XGBoost's models.")


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """The readers take a model's fields as they should be, and fail where they are not."""
    try:
        yield
    except UnsupportedError as error:
        raise ValueError(f"{name} cannot be imported: {error}") from None
    except KeyError as error:
        raise ValueError(f"{name} is damaged: {str(error)[:100]} is missing.") from error
    except (
        ArithmeticError,
        AttributeError,
        IndexError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{name} is damaged or truncated: {str(error)[:200]}.") from error
