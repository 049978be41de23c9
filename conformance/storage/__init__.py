"""Persistent state: the report directory, stored failures and the export cache."""
