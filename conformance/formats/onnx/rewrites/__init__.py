"""Rewrites of ONNX models. registry.py lists them."""
