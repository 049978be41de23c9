"""Runs one trial on one runtime: build, export, run and compare."""
