"""`trustlora evaluate`: metrics of a policy on test images, attacks on it, and the report."""
