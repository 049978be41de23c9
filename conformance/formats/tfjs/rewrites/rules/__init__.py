"""Rewrite rules by op family. A rule maps a `RewriteContext` to a replacement output or None."""
