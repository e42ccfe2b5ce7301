"""Trees that are grown by impurity, a level of a whole batch at a time."""
