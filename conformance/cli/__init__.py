"""The CLI commands. Each parses arguments, lazily imports and runs its job, and prints."""
