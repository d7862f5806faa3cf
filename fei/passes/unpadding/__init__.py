"""Unpadding: computes per-token layers only on the rows that something reads.

A row is one position of a batch, such as a token. `masks` describes sets of rows, which NumPy computes from each batch
before the run. `liveness` finds the rows of each tensor that reach an output, and `packing` rewrites the graph to hold
only those. That happens before differentiation, so the backward pass skips the same rows.
"""

from fei.passes.unpadding.packing import unpad

__all__ = ["unpad"]
