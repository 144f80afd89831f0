"""Private. The command line: its commands, their flags and their help. Importing it does not import torch."""
