"""Supervised worker processes, and the wire format between them."""
