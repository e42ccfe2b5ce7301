"""The same bits on other platforms. `nox -s platforms` runs these on emulated ARM64 and Windows."""
