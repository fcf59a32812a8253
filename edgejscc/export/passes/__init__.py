"""Graph and module transformations that preserve a model's function."""
