"""Copies of an ONNX model on which its noise is measured."""
