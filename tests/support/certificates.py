"""A certificate for 127.0.0.1, from an authority of the tests' own."""

import ssl
from functools import cache
from types import SimpleNamespace

import trustme

_authority = cache(trustme.CA)


def trusting():
    """A client's context. It is also far quicker to make than one with the usual authorities."""
    return ssl.create_default_context(cadata=_authority().cert_pem.bytes().decode())


def write_certificate(folder):
    """The files `authority`, `cert`, `key`, and `both`, which has the last two."""
    own = _authority().issue_cert("127.0.0.1")
    contents = {
        "authority": _authority().cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "both": own.private_key_and_cert_chain_pem,
    }
    for name, content in contents.items():
        content.write_to_path(folder / f"{name}.pem")
    return SimpleNamespace(**{name: folder / f"{name}.pem" for name in contents})
