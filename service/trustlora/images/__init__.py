"""Image decoding and preprocessing: from a file's bytes to the pixels that the network sees."""
