"""Growing trees by impurity."""
