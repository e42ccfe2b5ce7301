"""Final estimators that run on the device of their input, with the same result on each."""
