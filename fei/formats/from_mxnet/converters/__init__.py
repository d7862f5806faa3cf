"""MXNet's operators in terms of fei's. Importing a module registers its converters."""

__all__ = ["elementwise", "images", "layers", "losses", "reductions", "sequences", "tensors"]
