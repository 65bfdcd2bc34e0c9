"""Training: `fit` makes a model, `adapt` one more adapter, and `merge` one adapter from several."""
