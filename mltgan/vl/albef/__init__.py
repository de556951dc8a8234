"""ALBEF (Li et al. 2021): align image and text embeddings, then fuse the two with cross-attention."""
