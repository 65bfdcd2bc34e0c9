"""Tenants: their policies, plans, keys and limits, and how replicas keep them in step."""
