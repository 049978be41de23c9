"""A gate's plan, oracle, trials and metric thresholds."""
