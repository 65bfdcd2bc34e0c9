"""A model: its backbone, head and calibration tables, in memory and as a folder on disk."""
