"""Threshold search over sizes and versions."""
