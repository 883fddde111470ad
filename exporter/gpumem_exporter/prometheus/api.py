"""A client of Prometheus's query API, which Mimir, Thanos and VictoriaMetrics also serve."""

import json
import os
import re
import ssl
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import requests
from requests.adapters import HTTPAdapter, Retry

from gpumem_exporter import __version__
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.plumbing.stack_login import login_for

from .flags import TOKEN_VARIABLE

MAX_ANSWER_BYTES = 8 * 2**20  # parsed, an answer takes about seven times as much
_MAX_TOKEN_BYTES = 2**16
_TIMEOUT_SECONDS = (10, 150)  # to connect, and to answer: Prometheus gives up after 120
_RETRY = Retry(total=2, connect=1, read=1, other=0, respect_retry_after_header=False)
# urllib3 can't retry these for us: only the body tells a busy server's 503 from a query's timeout.
_BUSY_STATUSES, _RETRY_DELAYS_SECONDS = (429, 500, 502, 503), (0, 1, 2, 4)
_OVER_A_LIMIT = re.compile(
    r"too many (?!req|outst)|too (large|long)|exceed|limit|timed? ?out", re.I
)
_HINTS = {
    401: "Give a valid token with --token-file, and for Mimir or Cortex a --tenant. "
    "A `stack` answers only the user who runs it",
    403: "Check the token's rights, and --tenant",
    404: "The URL must be what comes before /api/v1; Mimir's ends in /prometheus",
}


class Series(NamedTuple):
    labels: dict[str, str]  # without the metric's name, which only some servers drop from a result
    samples: list[tuple[float, float]]  # Unix seconds and value


class TooLarge(UsageError):
    """A query hit a limit of size or time, at the server or here. A smaller query may work."""


class Prometheus:
    def __init__(
        self,
        url: str,
        token: str | None = None,
        ca_file: Path | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        url = url.strip() if "://" in url else f"http://{url.strip()}"
        self._base = re.sub(r"(/api/v1(/\w*)?|/graph|/query)?/*(\?.*)?$", "", url, count=1)
        self.name = printable(re.sub(r"//.*@", "//", url).partition("?")[0])  # without a password
        self.warnings: set[str] = set()  # such as that an answer is partial
        self._token, self._verify = token, str(ca_file) if ca_file else True
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": f"gpumem-exporter/{__version__}"})
        self._session.headers.update(headers or {})
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        if token:
            if not re.fullmatch(r"[!-~]+", token):
                raise UsageError("the token must be one word of ASCII; this one is not")
            # As `auth`, it goes before ~/.netrc, and a redirect to another host drops it.
            self._session.auth = self._add_token
        elif login := login_for(url):  # the user's own `stack`, whose password no proxy may see
            self._session.auth, self._session.trust_env = login, False
        if ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                cause = "no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
                raise UsageError(f"{ca_file}: {cause}") from error

    def close(self) -> None:
        self._session.close()

    def warning_notes(self) -> list[str]:
        """Return the first few of the server's warnings, as sentences for the user."""
        return [f"The server warned: {warning:.300}" for warning in sorted(self.warnings)[:5]]

    def label_values(self, label: str, selector: str, start: float, end: float) -> list[str]:
        parameters: dict[str, str | float] = {"match[]": selector, "start": start, "end": end}
        values = self._get(f"label/{label}/values", parameters) or []
        if not isinstance(values, list):
            self._fail("its answer is not a list of label values")
        return sorted(map(str, values))

    def series(self, selector: str, start: float, end: float) -> list[dict[str, str]]:
        """Return the series' labels. This reads only the index, so times are approximate."""
        found = self._get("series", {"match[]": selector, "start": start, "end": end}) or []
        if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
            self._fail("its answer is not a list of series")
        return found

    def query_range(self, query: str, start: float, end: float, step: float) -> list[Series]:
        parameters: dict[str, str | float] = {"query": query, "start": start, "end": end}
        return self._series(self._get("query_range", parameters | {"step": step}))

    def query(self, query: str, time: float) -> list[Series]:
        """Run an instant query. Only a range selector gives several samples for a series."""
        # VictoriaMetrics truncates to milliseconds, so a time of exactly x.100 may become x.099.
        return self._series(self._get("query", {"query": query, "time": f"{time:.3f}1"}))

    def _series(self, data: Any) -> list[Series]:
        try:
            return [
                Series(
                    {name: text for name, text in each["metric"].items() if name != "__name__"},
                    [(float(t), float(v)) for t, v in each.get("values") or [each["value"]]],
                )
                for each in data["result"] or ()
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            self._fail("its answer is not a list of series")

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _get(self, path: str, parameters: Mapping[str, str | float]) -> Any:
        delays = list(_RETRY_DELAYS_SECONDS)
        while True:
            response, answer = self._request(path, parameters)
            if response.ok:
                return self._data(answer)
            status, said = response.status_code, " ".join(str(answer.get("error", "")).split())
            cause = f"HTTP {status}: {self._safe(said)[:300] or response.reason}"
            if status in _HINTS:
                self._fail(f"{cause}. {_HINTS[status]}")
            timed_out = status == 504 or answer.get("errorType") == "timeout"
            if timed_out or status in (413, 414) or (status != 429 and _OVER_A_LIMIT.search(said)):
                self._fail(cause, TooLarge)
            if status not in _BUSY_STATUSES or not delays:
                self._fail(cause)
            time.sleep(delays.pop(0))

    def _data(self, answer: dict[str, Any]) -> Any:
        if answer.get("status") != "success":
            self._fail(f"it does not answer as Prometheus does. {_HINTS[404]}, with no login page")
        self.warnings.update(self._safe(str(text)) for text in answer.get("warnings") or ())
        if answer.get("isPartial"):  # a VictoriaMetrics cluster
            self.warnings.add("The answer is partial: some storage nodes did not respond.")
        return answer.get("data")

    def _request(
        self, path: str, parameters: Mapping[str, str | float]
    ) -> tuple[requests.Response, dict[str, Any]]:
        body = bytearray()
        try:
            with self._session.get(
                f"{self._base}/api/v1/{path}",
                params=parameters,
                timeout=_TIMEOUT_SECONDS,
                verify=self._verify,
                stream=True,
            ) as response:
                for chunk in response.iter_content(2**16):
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        self._fail(f"an answer passes {MAX_ANSWER_BYTES // 2**20} MiB", TooLarge)
        except requests.exceptions.SSLError as error:
            self._fail(f"{_first_cause(error)}. For a private authority, give --ca-file")
        except requests.exceptions.InvalidHeader:
            self._fail("the tenant or its header has characters that HTTP does not allow")
        except (ValueError, requests.exceptions.InvalidSchema):
            self._fail("it is not a URL such as http://prometheus:9090")
        except requests.RequestException as error:
            self._fail(_first_cause(error))
        try:
            answer = json.loads(body)
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            answer = {"error": "" if b"<html" in body.lower() else body.decode(errors="replace")}
        return response, answer

    def _safe(self, text: str) -> str:
        return printable(text.replace(self._token, "[token]") if self._token else text)

    def _fail(self, cause: str, kind: type[UsageError] = UsageError) -> NoReturn:
        raise kind(f"{self.name}: {self._safe(cause)}") from None


def connect(url: str, options: Namespace) -> Prometheus:
    """Return a client that is set up by the flags in flags.py."""
    tenant = {options.tenant_header or "X-Scope-OrgID": options.tenant} if options.tenant else {}
    return Prometheus(url, _token(options), options.ca_file, tenant)


def _token(options: Namespace) -> str | None:
    if not options.token_file:
        return os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        with options.token_file.open(encoding="utf-8-sig", errors="replace") as file:
            token: str = file.read(_MAX_TOKEN_BYTES).strip()
    except OSError as error:
        # Without the file's name, in case the token itself was given in its place.
        raise UsageError(f"--token-file: {error.strerror}") from None
    if not token:
        raise UsageError("--token-file: the file is empty")
    return token


def _first_cause(error: BaseException) -> str:
    """Return the innermost error: requests wraps "Connection refused" in three others."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return str(getattr(error, "strerror", None) or error)
