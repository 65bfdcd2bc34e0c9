"""The warnings that a reply may carry. They are apart from `standing`, which needs torch."""

from typing import Literal

WarningName = Literal["broken", "drift", "repeats"]
"""Why to doubt a tenant's answers. The gravest comes first."""
