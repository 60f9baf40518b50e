"""Scoring a stored model or a baseline, and tables of the results."""
