"""Private. One module for each command: parse, call, print. Its docstring is the command's description in `--help`.

Each imports its work only after the flags have been checked, so that `--help` and a mistake do not wait for torch.
"""
