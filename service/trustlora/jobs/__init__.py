"""Jobs: long work that makes and certifies a version. Training runs in a process of its own."""
