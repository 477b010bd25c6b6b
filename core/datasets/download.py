"""Checksummed downloads, through pooch."""

import logging
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

from core.errors import UserError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20
_READ_AND_WRITE_BITS = 0o666


def download(url: str, path: Path, md5: str) -> None:
    """Fetches an http(s) `url` as `path`, which appears only once it is whole and has the MD5 sum `md5`."""
    import pooch

    _log.info("Downloading %s", url)
    pooch.get_logger().setLevel(logging.WARNING)  # It would say the same again.
    downloader = pooch.HTTPDownloader(
        chunk_size=_CHUNK_BYTES,
        timeout=_TIMEOUT_SECONDS,
        headers={"Accept-Encoding": "identity"},
        hooks={"response": _refuse_insecure_redirect},
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # In a hidden folder, so that no reader takes what a killed download leaves for data.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=path.parent) as folder:
            fetched = Path(pooch.retrieve(url, f"md5:{md5}", path.name, folder, downloader=downloader))
            # pooch lets only the owner read, and data folders are often shared.
            fetched.chmod(path.parent.stat().st_mode & _READ_AND_WRITE_BITS)
            fetched.replace(path)
    except (OSError, ValueError) as error:
        reason = str(error).rstrip(".")
        raise UserError(
            f"Could not download {url}: {reason}.\nTry again, or fetch it yourself and save it as {path}."
        ) from error


def _refuse_insecure_redirect(response: Any, **_: object) -> None:
    """A hook of `requests`, which sees each response before its redirect is followed."""
    if not response.is_redirect:
        return
    target = urllib.parse.urljoin(response.url, response.headers["location"])
    if response.url.startswith("https:") and not target.lower().startswith("https:"):
        raise OSError(f"it redirects to the insecure address {target}")
