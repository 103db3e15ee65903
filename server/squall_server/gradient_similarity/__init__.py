"""Per-layer similarity of gradients: centered kernel alignment (CKA) and cosine similarity."""
