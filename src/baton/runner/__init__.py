"""A step in, its tokens out."""
