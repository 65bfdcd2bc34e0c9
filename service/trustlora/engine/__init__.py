"""Runs jobs on the device: the scheduler, executors, the weight cache and the back ends."""
