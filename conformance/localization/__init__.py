"""Fault localization for `explain`."""
