"""Private. What every layer may use: the batch, keyed randomness, atomic files, the console and the processes."""
