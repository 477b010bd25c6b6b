"""Downloads, from servers of the test's own on the loopback interface."""

import contextlib
import hashlib
import http.server
import shutil
import ssl
import subprocess
import threading
import urllib.parse

import pytest

from core.datasets.download import download
from core.errors import UserError

CONTENT = b"pixels" * 100
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves /whole and /cut, and redirects /to?ADDRESS."""

    def do_GET(self):
        self.server.requests.append(self.path)
        address = urllib.parse.urlsplit(self.path)
        if address.path == "/to":
            self.send_response(302)
            self.send_header("Location", address.query)
            self.send_header("Content-Length", "0")
            self.end_headers()
        elif address.path in ("/whole", "/cut"):
            self.send_response(200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(CONTENT if address.path == "/whole" else CONTENT[:50])
        else:
            self.send_error(404)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        yield server


@pytest.fixture
def secure(tmp_path, monkeypatch, plain):
    """An https server, whose certificate is made for the test and trusted by it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificate")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "certificate.pem"))
    with serving(tls) as server:
        yield server


def test_the_file_arrives_alone_and_as_readable_as_any_other(tmp_path, plain):
    path = tmp_path / "data/set.bin"
    download(f"{plain.url}/to?/whole", path, MD5)
    assert path.read_bytes() == CONTENT
    assert list(path.parent.iterdir()) == [path]
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.parametrize(
    ("name", "md5", "cause"),
    [("whole", "0" * 32, "MD5"), ("cut", MD5, "Incomplete|MD5"), ("gone", MD5, "404")],
)
def test_a_failure_is_explained_and_leaves_nothing(tmp_path, plain, name, md5, cause):
    with pytest.raises(UserError, match=rf"({cause}).*\n.*save it as .*set\.bin"):
        download(f"{plain.url}/{name}", tmp_path / "set.bin", md5)
    assert list(tmp_path.iterdir()) == []


def test_https_may_redirect_to_https_but_not_to_http(tmp_path, plain, secure):
    download(f"{secure.url}/to?/whole", tmp_path / "first.bin", MD5)
    assert (tmp_path / "first.bin").read_bytes() == CONTENT
    with pytest.raises(UserError, match="insecure address"):
        download(f"{secure.url}/to?{plain.url}/whole", tmp_path / "second.bin", MD5)
    assert plain.requests == []
