"""Options, conformance.toml and the runtime matrix."""
