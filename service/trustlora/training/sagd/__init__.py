"""SaGD: adversarial training whose rejection of unknown classes withstands small perturbations."""
