"""The one notion of "the same picture", for near duplicates in the data and for copies among samples alike.

It has no trained weights, so it works offline, and no model was trained on its features.
benchmarks/README.md has the method.
"""
