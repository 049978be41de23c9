"""One module for each command. No command imports another."""
