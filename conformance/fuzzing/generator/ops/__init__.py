"""The ops of generated programs, in one module per op family."""
