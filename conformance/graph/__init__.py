"""Format-neutral graph and rewrite types."""
