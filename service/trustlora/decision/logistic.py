"""Weighted logistic regression with a ridge penalty, which keeps separable data finite."""

import numpy as np
import scipy
from scipy.special import expit, log_expit

from trustlora.decision.arrays import Flags, Floats


def fit_logistic(inputs: Floats, outcome: Flags, weights: Floats, ridge: float = 1.0) -> Floats:
    """Fits `(n, k)` inputs and returns `(k + 1,)`: the coefficients, then the intercept.

    Only the ratios of the weights matter.
    """
    weights = weights / weights.sum()
    mean = weights @ inputs
    spread = np.sqrt(weights @ (inputs - mean) ** 2) + 1e-9
    design = np.column_stack([(inputs - mean) / spread, np.ones(len(inputs))])
    # A trace of penalty on the intercept too, for when every outcome is the same.
    penalty = np.append(np.full(inputs.shape[1], ridge), 0.01) / np.count_nonzero(weights)
    signs = np.where(outcome, 1.0, -1.0)

    def loss_and_gradient(fitted: Floats) -> tuple[float, Floats]:
        margins = signs * (design @ fitted)
        loss = -weights @ log_expit(margins) + penalty @ fitted**2 / 2
        return float(loss), penalty * fitted - (weights * signs * expit(-margins)) @ design

    start = np.zeros(design.shape[1])
    options = {"gtol": 1e-9, "ftol": 1e-14, "maxiter": 2000}
    fitted = scipy.optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x
    slopes = fitted[:-1] / spread
    return np.append(slopes, fitted[-1] - slopes @ mean)


def log_odds(inputs: Floats, fitted: Floats) -> Floats:
    """`(n,)` predictions for `(n, k)` inputs, from what `fit_logistic` returned."""
    return inputs @ fitted[:-1] + fitted[-1]
