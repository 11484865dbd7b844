"""Measuring how a GPU's matrix cores accumulate."""
