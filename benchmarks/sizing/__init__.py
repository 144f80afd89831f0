"""Which size of network draws best in a given time. Run it as `python -m benchmarks.sizing`."""
