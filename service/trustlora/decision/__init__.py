"""Scores and risk control: from a network's outputs to accepted or rejected answers.

It uses only NumPy and SciPy.
"""
