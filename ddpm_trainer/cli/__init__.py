"""Private. One module per command: parse, call, print."""
