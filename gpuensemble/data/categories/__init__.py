"""From categories to the numbers that trees see."""
