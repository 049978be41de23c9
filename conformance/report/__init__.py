"""Renderers for a `Report`. The report is their only input."""
