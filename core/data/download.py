"""Checksummed downloads."""

import hashlib
import http.client
import logging
import os
import urllib.request
from pathlib import Path
from typing import Any

from core.errors import UserError

__all__ = ["download"]

_log = logging.getLogger(__name__)


class _NoDowngrade(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *args: Any) -> Any:
        target = args[-1]
        if request.type == "https" and not target.lower().startswith("https:"):
            raise OSError(f"it redirects to the insecure address {target}")
        return super().redirect_request(request, *args)


def download(url: str, path: Path, md5: str) -> None:
    """Fetches `url` as `path`, which appears only once the file is whole and has the right sum."""
    _log.info("Downloading %s", url)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    digest = hashlib.md5(usedforsecurity=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urllib.request.build_opener(_NoDowngrade).open(url, timeout=60) as reply,
            draft.open("wb") as file,
        ):
            while chunk := reply.read(2**20):
                digest.update(chunk)
                file.write(chunk)
        if digest.hexdigest() != md5:
            raise OSError(f"its MD5 checksum is {digest.hexdigest()} and should be {md5}")
        draft.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"Could not download {url}: {error}.\nTry again, or fetch it yourself and save it as {path}."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
