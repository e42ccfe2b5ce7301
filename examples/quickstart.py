"""Train and score on the 1,797 handwritten digits that scikit-learn ships."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from gpuensemble import GradientBoostingClassifier

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

for label in ("first fit, with compiling or loading the kernels", "second fit"):
    start = time.perf_counter()
    model = GradientBoostingClassifier(random_state=0).fit(X, y)
    print(f"{label}: {time.perf_counter() - start:.2f} s")
print(f"device: {model.device_}")
print(f"test accuracy: {model.score(X_test, y_test):.3f}")
