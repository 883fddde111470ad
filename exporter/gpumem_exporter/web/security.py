"""TLS and passwords from --web.config.file. The files are reloaded when they change."""

import base64
import hmac
import logging
import os
import socket
import threading
import time
from http import HTTPStatus
from pathlib import Path

import bcrypt

from gpumem_exporter.model.errors import UsageError

from .server import Access
from .settings import WebSettings, load_settings

log = logging.getLogger(__name__)

_BCRYPT_MAX_BYTES = 72
_MAX_WAITING_TO_HASH = 8
_RETRY_SECONDS = 1


def _versions(files: tuple[Path, ...]) -> list[tuple[int, ...] | None]:
    """Return for each file a value that changes whenever the file does."""
    versions: list[tuple[int, ...] | None] = []
    for file in files:
        try:
            found = file.stat()
            versions.append((found.st_ino, found.st_size, found.st_ctime_ns))
        except (OSError, ValueError):
            versions.append(None)
    return versions


class Security(Access):
    def __init__(self, file: Path) -> None:
        self._file = file
        self._settings = load_settings(file)
        self._versions = _versions(self._settings.files)
        self._problem, self._tried_at = "", 0.0
        self._reloading, self._hashing = threading.Lock(), threading.Lock()
        self._queue = threading.Semaphore(_MAX_WAITING_TO_HASH)
        self._secret = os.urandom(32)
        self._accepted: dict[bytes, bytes] = {}  # by user: a keyed digest, never the password
        self.uses_tls = self._settings.tls is not None
        if not (self.uses_tls or self._settings.password_hashes):
            log.warning("%s sets neither TLS nor a password; anyone may scrape", file)

    def wrap(self, connection: socket.socket) -> socket.socket:
        if not (tls := self._current().tls):
            return connection
        # The handshake happens at the first read, in the connection's own thread.
        return tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)

    def headers(self) -> dict[str, str]:
        return self._settings.headers

    def check(self, authorization: bytes) -> HTTPStatus:
        if not (hashes := self._current().password_hashes):
            return HTTPStatus.OK
        scheme, _, encoded = authorization.partition(b" ")
        try:
            user, _, password = base64.b64decode(encoded).partition(b":")
        except ValueError:
            return HTTPStatus.UNAUTHORIZED
        if scheme.lower() != b"basic":
            return HTTPStatus.UNAUTHORIZED
        # Hash for an unknown user too, so that the timing does not reveal which names exist.
        expected = hashes.get(user) or next(iter(hashes.values()))
        digest = hmac.digest(self._secret, expected + password, "sha256")
        if hmac.compare_digest(self._accepted.get(user, b""), digest):
            return HTTPStatus.OK
        if not self._queue.acquire(blocking=False):
            return HTTPStatus.TOO_MANY_REQUESTS
        with self._hashing:  # wrong passwords can keep at most one core busy
            matches = bcrypt.checkpw(password[:_BCRYPT_MAX_BYTES], expected)
        self._queue.release()
        if not (matches and user in hashes):
            return HTTPStatus.UNAUTHORIZED
        self._accepted[user] = digest
        return HTTPStatus.OK

    def _current(self) -> WebSettings:
        with self._reloading:
            versions = _versions(self._settings.files)
            # Retry a failed reload: the new config may name a certificate that is written later.
            retry = self._problem and time.monotonic() - self._tried_at > _RETRY_SECONDS
            if retry or versions != self._versions:
                self._versions, self._tried_at = versions, time.monotonic()
                self._reload()
            return self._settings

    def _reload(self) -> None:
        try:
            if not self._file.is_file():  # opening a pipe would block
                raise UsageError(f"{self._file}: not a plain file")
            new = load_settings(self._file)
            # A half-written file must not turn off TLS or passwords.
            if (new.tls is not None) != self.uses_tls or (
                self._settings.password_hashes and not new.password_hashes
            ):
                raise UsageError(f"{self._file}: switching TLS or passwords takes a restart")
        except Exception as error:  # no mistake in the files may stop the server
            if str(error) != self._problem:
                log.warning("keeping the previous web settings: %s", error)
            self._problem = str(error) or repr(error)
        else:
            self._settings, self._problem = new, ""
            log.info("reloaded %s", self._file)
