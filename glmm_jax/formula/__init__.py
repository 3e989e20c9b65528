"""Turns a formula and a data frame into an ordinary model and grouped data, and names the results."""
