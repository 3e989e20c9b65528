"""Pure, traceable JAX: models, grouped data, the mode search and the integration rules."""
