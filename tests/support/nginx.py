"""A real nginx of the tests' own, on the configuration that the project ships."""

import contextlib
import socket
import subprocess
from pathlib import Path

from tests.support.running import eventually

SHIPPED = (Path(__file__).parents[2] / "deploy/nginx/trustlora.conf").read_text()

_AROUND = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {pem}; ssl_certificate_key {pem};
        {location}
    }}
}}
"""


@contextlib.contextmanager
def nginx(program, folder, *, port, pem, upstream, location=SHIPPED):
    """Serves HTTPS on `port`, in front of the service at the URL `upstream`."""
    location = location.replace("http://127.0.0.1:8000", str(upstream))
    (folder / "nginx.conf").write_text(_AROUND.format(port=port, pem=pem, location=location))
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as process:

        def is_listening():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(is_listening)
            yield
        finally:
            process.kill()
