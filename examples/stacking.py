"""Stacking against its members, with several ways to combine them."""

from _common import Example
from matplotlib import pyplot
from sklearn.datasets import make_classification
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

import gpuensemble as ge

example = Example(__doc__)
table = make_classification(1000, 16, n_informative=5, n_redundant=2, flip_y=0.1, random_state=0)
X, X_test, y, y_test = train_test_split(*table, test_size=0.2, random_state=0)

members = [
    ("forest", ge.RandomForestClassifier(10, random_state=0, device=example.device)),
    ("neighbours", KNeighborsClassifier()),
    ("linear", LogisticRegression()),
]
network = MLPClassifier(8, learning_rate_init=0.03, tol=0.003, random_state=0)
stack = ge.StackingClassifier
ensembles = {
    "soft vote": VotingClassifier(members, voting="soft"),
    "logistic stack": stack(members, LogisticRegression()),
    "Super Learner": stack(members, ge.SuperLearnerClassifier()),
    "feature-weighted": stack(members, ge.FeatureWeightedClassifier(30.0), passthrough=True),
    "dynamic selection": stack(members, ge.DynamicSelectionClassifier(), passthrough=True),
    "network as member": stack([*members, ("network", network)]),
    "network as combiner": stack(members, network),
    "cascade": stack(members, stack(members), passthrough=True),
}
scores = {}
for name, model in [*members, *ensembles.items()]:
    scores[name] = model.fit(X, y).score(X_test, y_test)
    print(f"{name:20}{scores[name]:7.3f}")
weights = ensembles["Super Learner"].final_estimator_.weights_
print("Super Learner's weights:", *(f"{w:.2f}" for w in weights))

figure, ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
for names, label in (dict(members), "member"), (ensembles, "ensemble"):
    ax.plot([scores[name] for name in names], list(names), "o", label=label)
ax.set_xlabel(f"accuracy on {len(y_test)} test rows")
ax.invert_yaxis()
ax.grid(color="0.9")
ax.legend(loc="lower left")
example.save(figure, "stacking")
