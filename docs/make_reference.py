"""Writes reference.md from the signatures and docstrings: python docs/make_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import gpuensemble

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# API reference

Every public name. The guides explain the parameters, and so does `help()` on a class. Estimators
also have scikit-learn's `get_params` and `set_params`. `python docs/make_reference.py` writes this
page from the source. [Another page](coming-from.md) has `gpuensemble.xgboost` and
`gpuensemble.lightgbm`, whose interfaces are those of the originals."""
# A package, its heading and its guide.
SECTIONS = {
    "boosting": ("Gradient boosting", "boosting"),
    "forest": ("Trees and forests", "forests"),
    "bagging": ("Bagging", "bagging"),
    "adaboost": ("AdaBoost", "adaboost"),
    "stacking": ("Stacking", "stacking"),
    "automl": ("Automatic ensembles", "auto-ensemble"),
    "base": ("Progress", "boosting"),
    "io": ("Files", "saving"),
    "importing": ("Models of other libraries", "importing"),
    "export": ("gpuensemble.export", "export"),
    "inspection": ("gpuensemble.inspection", "inspection"),
    "plot": ("gpuensemble.plot", "plots"),
}


def public_names():
    modules = [gpuensemble, gpuensemble.export, gpuensemble.inspection, gpuensemble.plot]
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def call(name, function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    bare = signature.replace(parameters=parameters, return_annotation=signature.empty)
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", str(bare))


def members(kind):
    """The methods and properties that this package gives a class."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        is_generated = re.fullmatch(r"set_\w+_request|get_metadata_routing|[gs]et_params", name)
        if owner.__module__.startswith("gpuensemble") and not (name[0] == "_" or is_generated):
            member = getattr(kind, name)
            if isinstance(member, property):
                yield name, summary(member)
            elif inspect.isfunction(member):
                yield call(name, member), summary(member)


def section(package, things):
    heading, guide = SECTIONS[package]
    yield f"## {heading}\n\nGuide: [{guide}.md]({guide}.md)."
    owners = {}
    for name, thing in things.items():
        signature = textwrap.fill(call(name, thing), 100, subsequent_indent="    ")
        yield f"### {name}\n\n```text\n{signature}\n```\n\n{textwrap.fill(summary(thing), 100)}"
        for member in members(thing) if inspect.isclass(thing) else ():
            owners.setdefault(member, []).append(name)
    rows = [
        f"| `{member}` | {group_name(names, things)} | {text} |"
        for (member, text), names in sorted(owners.items())
    ]
    if rows:
        yield "\n".join(["### Methods and properties\n", "| Name | Of | |", "|---|---|---|", *rows])


def group_name(names, things):
    """A short way to say which of the section's classes those are."""
    estimators = [name for name, thing in things.items() if hasattr(thing, "fit")]
    for word, ending in ("All", ""), ("Classifiers", "Classifier"), ("Regressors", "Regressor"):
        if len(names) > 1 and names == [name for name in estimators if name.endswith(ending)]:
            return word
    stems = [re.sub("Classifier$|Regressor$", "", name) for name in names]
    return ", ".join(
        dict.fromkeys(
            f"{stem}…" if stems.count(stem) > 1 else name
            for name, stem in zip(names, stems, strict=True)
        )
    )


def page():
    by_package = {package: {} for package in SECTIONS}
    for name, thing in public_names().items():
        by_package[thing.__module__.split(".")[1].replace("objectives", "boosting")][name] = thing
    parts = [part for package, things in by_package.items() for part in section(package, things)]
    return "\n\n".join([INTRODUCTION, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
