"""Errors of remote storage: which are worth a retry, and how to report them without secrets."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# By name, since each comes from a package that may not be installed.
_TRANSIENT_CLASSES = frozenset(
    {
        *("ConnectionError", "TimeoutError", "IncompleteRead"),  # Python's; botocore has the first
        *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
        *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    }
)
_TRANSIENT_STATUSES = frozenset({408, 409, 429, 500, 502, 503, 504})
# S3 sends these with status 400, which otherwise means that the request itself is wrong.
_TRANSIENT_S3_CODES = frozenset(
    {
        *("ThrottlingException", "KMS.ThrottlingException", "RequestTimeout"),
        *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),
    }
)
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|connection_string", re.I)
# A password may hold slashes, as those of AWS do, but a port is no password. In Azure's URLs the
# name before the @ is a container's.
_CREDENTIALS = re.compile(
    r"(?<=://)[^/:\s]*:(?!\d+/|:)\S*@|(?<=://)(?<!abfs://)(?<!abfss://)(?<!az://)[^/\s]*@"
)


def without_credentials(path: str) -> str:
    """Drop the user, password and query from a URL."""
    return _CREDENTIALS.sub("", path).partition("?")[0] if "://" in path else path


def is_transient(error: BaseException) -> bool:
    """Say whether the same request may well succeed in a moment."""
    return any(
        _TRANSIENT_CLASSES & {cls.__name__ for cls in type(link).__mro__}
        or _status(link) in _TRANSIENT_STATUSES
        or _response(link).get("Error", {}).get("Code") in _TRANSIENT_S3_CODES
        for link in _chain(error)
    )


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if it has one."""
    return next(filter(None, map(_status, _chain(error))), None)


def describe(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    """Describe an error, with the credentials of the URL and of the options blanked out."""
    text = f"{type(error).__name__}: {error}"
    secrets = [*_secrets(options), url.partition("?")[2]]
    for login in _CREDENTIALS.findall(url):
        secrets += re.split("[:/@]", login)  # libraries cut a URL up before they quote it
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
    text = re.sub(r"\w+://[^\s'\"]+", lambda found: without_credentials(found[0]), text)
    return " ".join(text.split()).rstrip(".")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error, "response", None)
    return response if isinstance(response, Mapping) else {}


def _status(error: BaseException) -> int | None:
    found = [
        _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode"),  # botocore
        *(getattr(error, name, None) for name in ("status", "status_code", "code")),
    ]
    return next((status for status in found if isinstance(status, int)), None)


def _secrets(options: Mapping[str, Any], within_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = within_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str):
            yield value
