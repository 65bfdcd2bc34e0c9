"""An image classification service that accepts or rejects each answer.

The command line and the HTTP API are the public interface. Every submodule is private.
"""

from importlib.metadata import version

__all__ = ["__version__"]

__version__ = version("trustlora")
