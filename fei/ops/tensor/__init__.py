"""Creating, indexing and rearranging tensors."""
