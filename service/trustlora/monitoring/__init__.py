"""Monitoring: drift, accuracy without labels, counts over time, and Prometheus metrics."""
