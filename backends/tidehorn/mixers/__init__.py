"""Operators that read other tokens or keep state. A traced pass is cut into blocks at these.

Importing the package registers them all. Each imports its kernel on first use, since a CPU install has no `triton`.
"""

from tidehorn.mixers import attention, collectives, convolution, log_mel, lookup, scan

__all__ = ["attention", "collectives", "convolution", "log_mel", "lookup", "scan"]
