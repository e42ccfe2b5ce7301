"""The primitives in the Array API standard alone: their definition, and the tests' oracle."""
