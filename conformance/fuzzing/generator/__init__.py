"""Random JAX programs, valid by construction, as Python source. Nothing here imports JAX."""
