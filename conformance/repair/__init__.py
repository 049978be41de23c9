"""The rewrite search and validation for `fix`."""
