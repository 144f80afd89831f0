"""Python runs this as it starts, in every process that a test launches.

The tests launch hundreds, and each would spend a quarter of its life searching torch's modules for garbage.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
