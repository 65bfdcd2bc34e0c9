"""The prediction pipeline: files to pixels to outputs to decisions to answers."""
