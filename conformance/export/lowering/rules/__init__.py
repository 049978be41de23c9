"""Lowering rules, in one module per family of primitives. registry.py combines them."""
