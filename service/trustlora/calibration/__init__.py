"""Calibration: held-out images, the tables made from them, their files and background jobs."""
