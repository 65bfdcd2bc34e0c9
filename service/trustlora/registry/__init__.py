"""Models, their versions and their adapters. `ModelRuntime` is one open version."""
