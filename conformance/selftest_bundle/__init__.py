"""Writes the self-test."""
