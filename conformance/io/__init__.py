"""Reading and writing tensor files, TOML files and output directories."""
