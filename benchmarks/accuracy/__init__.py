"""How well our rule and other tools' rules distinguish injected faults from rounding error."""
