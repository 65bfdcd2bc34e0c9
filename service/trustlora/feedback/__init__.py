"""Feedback: prediction ids, people's labels, the audit, and recalibration from those labels."""
