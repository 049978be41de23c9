"""Export of JAX functions: the lowering to TensorFlow ops, and jaxprs as Python source."""
