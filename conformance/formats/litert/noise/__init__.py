"""Copies of a LiteRT model on which its noise is measured."""
