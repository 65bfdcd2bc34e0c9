"""What /v1/stats and Prometheus show of each tenant: its traffic, drift and audit together."""
