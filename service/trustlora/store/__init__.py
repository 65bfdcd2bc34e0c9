"""Persistence: the service's state in SQLite or PostgreSQL, with migrations and backups."""
