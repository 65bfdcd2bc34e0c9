"""Loaded models and their adapters. `ModelRuntime` is one loaded version."""
