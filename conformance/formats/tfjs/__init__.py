"""TensorFlow.js graph and layers models."""
