"""Zero-shot and few-shot classifiers, from prompts to a vision-language model."""
