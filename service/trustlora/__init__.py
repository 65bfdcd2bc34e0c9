"""An image classification service that accepts or rejects each answer.

The public interface is the command line, the HTTP API, `trustlora.client` and
`trustlora.ray_serve.app`. Every other submodule is private.
"""

from importlib.metadata import version

__all__ = ["__version__"]

__version__ = version("trustlora")
