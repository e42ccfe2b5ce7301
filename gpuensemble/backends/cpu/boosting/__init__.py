"""Growing boosted trees on the CPU."""
