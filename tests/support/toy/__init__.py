"""A format whose model is a line y = gain * x + bias, stored as JSON."""
