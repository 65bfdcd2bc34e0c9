"""Merging the adapters of several image sources into one."""
