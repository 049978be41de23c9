"""The search through generated programs, from a batch to a finding for each cause."""
