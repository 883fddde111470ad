"""Reads --web.config.file, which has the format of Prometheus's exporter-toolkit."""

import re
import ssl
import stat
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpumem_exporter.plumbing import yamlfile
from gpumem_exporter.plumbing.yamlfile import Value

_VERIFY_MODES = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_TLS_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_BCRYPT = re.compile(
    r"\$2[aby]\$(?:0[4-9]|[12][0-9]|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}"
)


def _password_hash(text: str) -> str:
    if not _BCRYPT.fullmatch(text.strip()):  # the error must not quote it: it may be a password
        raise ValueError("not a bcrypt hash; make one with: htpasswd -nBC 10 ''")
    return text.strip()


def _header_value(text: str) -> str:
    if not (text.strip().isascii() and text.strip().isprintable()):
        raise ValueError("a header is one line of ASCII text")
    return text.strip()


_Header = Annotated[str, Meta(extra={"parse": _header_value})]
_PasswordHash = Annotated[str, Meta(extra={"parse": _password_hash})]


class _Headers(Struct, frozen=True, rename="kebab", omit_defaults=True):
    content_security_policy: _Header | None = None
    strict_transport_security: _Header | None = None
    x_content_type_options: _Header | None = None
    x_frame_options: _Header | None = None
    x_xss_protection: _Header | None = None


class _HttpConfig(Struct, frozen=True):
    http2: bool = False
    headers: _Headers = _Headers()


class _TlsConfig(Struct, frozen=True):
    cert_file: Path | None = None
    key_file: Path | None = None
    client_auth_type: Literal[
        "NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"
    ] = "NoClientCert"
    client_ca_file: Path | None = None
    min_version: Literal["TLS12", "TLS13"] = "TLS12"
    max_version: Literal["TLS12", "TLS13"] = "TLS13"


class _WebConfig(Struct, frozen=True):
    tls_server_config: _TlsConfig = _TlsConfig()
    http_server_config: _HttpConfig = _HttpConfig()
    basic_auth_users: tuple[tuple[str, _PasswordHash], ...] = ()


class WebSettings(NamedTuple):
    """The web config, ready for the server to use."""

    tls: ssl.SSLContext | None
    password_hashes: dict[bytes, bytes]  # by user name
    headers: dict[str, str]  # added to every response
    files: tuple[Path, ...]  # the settings must be read again when one of these changes


def load_settings(file: Path) -> WebSettings:
    """Read the web config and the certificates that it names. Raises UsageError."""
    document = yamlfile.load(file)
    config = document.convert(_WebConfig)
    http, tls = config.http_server_config, config.tls_server_config
    if http.http2:
        cause = "HTTP/2 is not supported; set it to false or leave it out"
        document["http_server_config"]["http2"].fail(cause)
    # Any TLS key asks for TLS, so that a missing certificate is an error and not plain HTTP.
    tls_section = document["tls_server_config"]
    wants_tls = any(tls_section.entries().values())
    return WebSettings(
        tls=_tls_context(tls, tls_section) if wants_tls else None,
        password_hashes={user.encode(): text.encode() for user, text in config.basic_auth_users},
        headers={name.title(): text for name, text in msgspec.to_builtins(http.headers).items()},
        files=(file, *filter(None, (tls.cert_file, tls.key_file, tls.client_ca_file))),
    )


def _tls_context(tls: _TlsConfig, section: Value) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _TLS_VERSIONS[tls.min_version]
    context.maximum_version = _TLS_VERSIONS[tls.max_version]
    if context.maximum_version < context.minimum_version:
        section["max_version"].fail("is below min_version")
    certificate = _readable_file(tls.cert_file, section["cert_file"])
    key = _readable_file(tls.key_file, section["key_file"])
    try:
        context.load_cert_chain(certificate, key, password="")  # never prompt at a terminal
    except OSError as error:
        cause = f"with key_file, not a PEM certificate and its unencrypted key: {error}"
        section["cert_file"].fail(cause)
    context.verify_mode = _VERIFY_MODES[tls.client_auth_type]
    client_ca = section["client_ca_file"]
    if context.verify_mode != ssl.CERT_NONE:
        try:
            context.load_verify_locations(_readable_file(tls.client_ca_file, client_ca))
        except OSError as error:
            client_ca.fail(f"not a PEM certificate: {error}")
    elif tls.client_ca_file:
        client_ca.fail("would check nobody: set client_auth_type too")
    return context


def _readable_file(path: Path | None, setting: Value) -> Path:
    if path is None:
        setting.fail("is required")
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            setting.fail(f"{path}: not a plain file")
        path.open("rb").close()
    except OSError as error:
        setting.fail(f"{path}: {error.strerror}")
    except ValueError as error:
        setting.fail(f"{setting.text()!r} is not a path: {error}")
    return path
