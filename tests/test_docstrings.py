"""Everything public has complete numpydoc, whose examples run."""

import doctest
import inspect
import re
from operator import attrgetter

import matplotlib
import pytest
from matplotlib import pyplot
from sklearn.base import BaseEstimator, is_classifier

import gpuensemble as ge
from gpuensemble.base.docstrings import document
from tests.support import table

NumpyDocString = pytest.importorskip("numpydoc.docscrape").NumpyDocString

MODULES = [ge, ge.export, ge.inspection, ge.plot]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
CLASSES = {name: thing for name, thing in PUBLIC.items() if inspect.isclass(thing)}
ESTIMATORS = {name: kind for name, kind in CLASSES.items() if issubclass(kind, BaseEstimator)}


def own_members(kind):
    """The public methods and properties that this package gives a class."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        is_generated = re.fullmatch(r"set_\w+_request", name)
        if owner.__module__.startswith("gpuensemble") and not (name[0] == "_" or is_generated):
            member = getattr(kind, name)
            if inspect.isroutine(member) or isinstance(member, property):
                yield name, member


MEMBERS = {
    member: f"{owner}.{name}"
    for owner, kind in CLASSES.items()
    for name, member in own_members(kind)
}
FUNCTIONS = {name: thing for name, thing in PUBLIC.items() if name not in CLASSES} | {
    name: member for member, name in MEMBERS.items() if not isinstance(member, property)
}


def each(things):
    return pytest.mark.parametrize("thing", things.values(), ids=things)


def entries(thing, *sections):
    """The names in those sections, each of which must have a type and a description."""
    parsed = NumpyDocString(inspect.cleandoc(thing.__doc__ or ""))
    assert any(parsed["Summary"]), "no summary"
    found = [entry for section in sections for entry in parsed[section]]
    assert [entry.name for entry in found if not (entry.type and entry.desc)] == []
    return [name.lstrip("*") for entry in found for name in entry.name.split(", ")]


def parameters(thing):
    return [name for name in inspect.signature(thing).parameters if name != "self"]


@pytest.mark.parametrize("module", MODULES, ids=attrgetter("__name__"))
def test_all_lists_what_a_package_offers(module):
    offered = [
        name
        for name, thing in vars(module).items()
        if name[0] != "_" and getattr(thing, "__module__", "").startswith(module.__name__)
    ]
    assert set(offered) <= set(module.__all__) <= set(dir(module))
    assert len(set(module.__all__)) == len(module.__all__)


@each(FUNCTIONS)
def test_a_function_documents_its_parameters_and_result(thing):
    assert entries(thing, "Parameters") == parameters(thing)
    returns_nothing = inspect.signature(thing).return_annotation is None
    assert bool(entries(thing, "Returns", "Yields")) != returns_nothing


@each(CLASSES)
def test_a_class_documents_its_parameters_and_properties(thing):
    # The fields of a result are its attributes.
    named = entries(thing, "Parameters") or entries(thing, "Attributes")
    assert [name for name in named if not isinstance(getattr(thing, name, 0), property)] == (
        parameters(thing)
    )
    bare = {name for name, member in own_members(thing) if not member.__doc__}
    assert bare <= set(entries(thing, "Attributes"))


def fitted(kind):
    """With every option that adds an attribute."""
    if kind.__name__.startswith("Stacking"):
        model = kind([("tree", PUBLIC[kind.__name__.replace("Stacking", "DecisionTree")]())], cv=2)
    else:
        model = kind()
    options = {"n_estimators": 20, "max_depth": 2, "random_state": 0, "keep_sample_weights": True}
    options |= {"bootstrap": True, "oob_score": True, "early_stopping_rounds": 2}
    model.set_params(**{name: options[name] for name in options.keys() & model.get_params()})
    X, y = table(60, 2, n_classes=2 * is_classifier(model))
    frame = pytest.importorskip("pandas").DataFrame(abs(X) % 1, columns=["a", "b"])
    if kind is ge.GradientBoostingRanker:
        return model.fit(frame, abs(y), groups=[0] * len(y))
    return model.fit(frame, [(x > 0, abs(x)) for x in y] if hasattr(model, "y_format") else y)


@each(ESTIMATORS)
def test_an_estimator_documents_its_fitted_attributes_and_has_an_example(thing):
    model, documented = fitted(thing), set(entries(thing, "Attributes"))
    public = {name for name in vars(model) if name.endswith("_") and name[0] != "_"}
    assert public - documented == set()
    assert [name for name in documented if not hasattr(model, name)] == []
    assert ">>>" in thing.__doc__


@each({name: one for name, one in (PUBLIC | FUNCTIONS).items() if ">>>" in (one.__doc__ or "")})
def test_the_example_runs(thing, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(thing.__doc__, {}, thing.__name__, None, 0)
    runner = doctest.DocTestRunner(
        False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    try:
        assert runner.run(example).failed == 0
    finally:
        pyplot.close("all")


def test_shared_entries_follow_the_signature_and_yield_to_a_docstring_of_its_own():
    @document(
        "\nParameters\n----------\na : int\n    Shared.\nb : str\n    Shared.\nc : int\n    No."
    )
    def function(b="x", a=1):
        """Summary.

        Parameters
        ----------
        a : float
            Own.
        """

    assert function.__doc__ == (
        'Summary.\n\nParameters\n----------\nb : str, default="x"\n    Shared.\n'
        "a : float, default=1\n    Own."
    )
