"""Private. Building a model from its spec, loading its weights, and exporting them."""
