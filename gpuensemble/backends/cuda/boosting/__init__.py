"""Growing boosted trees."""
