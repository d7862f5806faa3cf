"""Graph transformations: automatic differentiation and pattern fusion."""
