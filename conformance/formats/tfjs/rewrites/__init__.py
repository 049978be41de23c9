"""Rewrites of tfjs graph models. They depend only on NumPy, so the lowering can use them too."""
