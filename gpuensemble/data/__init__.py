"""The one door for user input: features, targets, labels and weights."""
