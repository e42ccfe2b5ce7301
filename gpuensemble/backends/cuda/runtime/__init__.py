"""From kernels written in Python to launches on a device."""
