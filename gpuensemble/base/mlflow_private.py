"""The hook into MLflow that is not public. It is imported only by a fit that finds MLflow loaded.

`mlflow.sklearn.autolog` patches the classes that it finds in scikit-learn's own modules, and has no
way to register others. So the first fit under it adds ours to that list, and has it patch again.
"""

import sys

_LISTER = "_gen_estimators_to_patch"


def join_autolog() -> bool:
    """Return whether our estimators have just been patched. Without the hook, nothing changes."""
    from mlflow.utils.autologging_utils import AUTOLOGGING_INTEGRATIONS, autologging_is_disabled

    flavor = sys.modules["mlflow.sklearn"]
    theirs = getattr(flavor, _LISTER, None)
    if theirs is None or theirs.__module__ == __name__ or autologging_is_disabled("sklearn"):
        return False
    package = sys.modules["gpuensemble"]
    ours = [kind for name in package.__all__ if hasattr(kind := getattr(package, name), "fit")]
    setattr(flavor, _LISTER, lambda: [*theirs(), *ours])
    # `mlflow.autolog` leaves a mark among the settings, which is no argument.
    settings = dict(AUTOLOGGING_INTEGRATIONS["sklearn"])
    flavor.autolog(
        **{key: value for key, value in settings.items() if key != "globally_configured"}
    )
    AUTOLOGGING_INTEGRATIONS["sklearn"].update(settings)
    return True
