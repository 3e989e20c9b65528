"""The `Fit` object and what it offers for any model."""
