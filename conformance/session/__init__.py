"""One command's workers, caches and stored failures."""
