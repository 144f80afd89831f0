"""Private. What a user's program calls, as `cli` is what a shell calls. The package's root exports the public names."""
