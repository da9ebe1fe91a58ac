"""Access control: API key authentication, and the `Origin` and `Host` checks that block unauthorized web pages.

A loopback server with no key is still reachable from any page open in the user's browser, in two ways. A cross-origin
request is detected by its `Origin` header. DNS rebinding, where a page resolves its own host name to this address to
appear same-origin, is detected by the `Host` header. Non-browser clients send no `Origin`.
"""

import hashlib
import ipaddress
import re
import socket
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from tailrace.errors import RequestError, SetupError

_API_KEY_PATTERN = re.compile(r"[!-~]+")
_KEY_NAME_PATTERN = re.compile(r"\w[\w.@+-]{0,63}")
_HOST_PATTERN = re.compile(r"[\w.-]+")
_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?")
_DEFAULT_PORT_PATTERN = re.compile(r"(http://.*):80|(https://.*):443")
_PORT_PATTERN = re.compile(r":\d*$")
_RESERVED_DOMAIN_SUFFIXES = (".localhost", ".internal")  # reserved: public DNS cannot resolve these


class ApiKeyError(RequestError):
    status = 401
    headers = (("www-authenticate", "Bearer"),)


class ForbiddenError(RequestError):
    status = 403


class _KeyIdentity(NamedTuple):
    name: str  # for logs, metrics and records; empty if the server's only key has no name
    owner: str


class AccessPolicy:
    """`key` is one API key, a sequence of keys, or a mapping from names to keys. With None, no key is required."""

    def __init__(
        self,
        key: str | Sequence[str] | Mapping[str, str] | None = None,
        origins: Iterable[str] = (),
        hosts: Iterable[str] = (),
        bind_host: str = "localhost",
    ) -> None:
        keys = [key] if isinstance(key, str) else key
        self.keys = tuple(keys.values() if isinstance(keys, Mapping) else keys or ())  # for redaction
        # Indexed by digest, so that the lookup time reveals nothing about a key.
        self._identities = {} if keys is None else _index_api_keys(keys)
        self._anonymous_owner = _derive_owner(_hash_api_key(""))
        self._accepted_host_header: str | None = None  # the latest that was accepted on any interface
        self._allowed_origins = {_normalize_origin(origin) for origin in origins}
        self._allowed_hosts = {
            "localhost",
            bind_host.lower(),
            socket.gethostname().lower(),
            *map(_normalize_host, hosts),
        }

    @property
    def requires_api_key(self) -> bool:
        return bool(self._identities)

    @property
    def key_names(self) -> list[str]:
        return [identity.name for identity in self._identities.values()]

    def authorize_request(self, scope: Scope) -> str:
        """Return the name of the request's API key, which may be empty.

        Raises `ForbiddenError` or `ApiKeyError` if the request fails the origin, host or API key check.
        """
        headers = Headers(scope=scope)
        origin = next(iter(headers.getlist("origin")), None)  # `get` would raise and catch a `KeyError`
        if "*" not in self._allowed_origins and origin not in self._allowed_origins:
            if origin is not None:
                _check_same_origin(origin, headers)
            if not self.requires_api_key:  # with a key, DNS rebinding gains nothing
                self._check_host(headers, scope)
        return self._authenticate_key(headers).name if self.requires_api_key else ""

    def identify_owner(self, headers: Headers) -> str:
        """Return the owner of what an authorized request stores and reads: a digest of its API key or the key's name.

        With configured keys, the other header may hold a placeholder, so only the accepted key counts. With none,
        clients that send different keys are still isolated.
        """
        if self.requires_api_key:
            return self._authenticate_key(headers).owner
        bearer_key, header_key = _get_provided_keys(headers)
        return _derive_owner(_hash_api_key(key)) if (key := bearer_key or header_key) else self._anonymous_owner

    def identify_record_owner(self, headers: Headers) -> str:
        """Return the owner of an authorized request's records. It is empty unless keys have names to tell apart."""
        return self.identify_owner(headers) if any(self.key_names) else ""

    def wrap_with_cors(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app` in CORS middleware, so that allowed origins can read responses, including errors."""
        if not self._allowed_origins:
            return app
        return CORSMiddleware(
            app,
            allow_origins=self._allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("retry-after", "x-request-id", "request-id"),
        )

    def _authenticate_key(self, headers: Headers) -> _KeyIdentity:
        """Accept a key in `Authorization` or else `x-api-key`: a client may put a placeholder in the other header."""
        provided_keys = _get_provided_keys(headers)
        for key in provided_keys:
            if identity := self._identities.get(_hash_api_key(key)):
                return identity
        reason = "the API key is wrong" if any(provided_keys) else "this server needs an API key"
        raise ApiKeyError(f"{reason}: send it as a Bearer token, or in x-api-key", code="invalid_api_key")

    def _check_host(self, headers: Headers, scope: Scope) -> None:
        """Reject DNS rebinding: such a request appears same-origin, but its `Host` is the page's own name."""
        if (host_header := headers.get("host", "localhost")) == self._accepted_host_header:
            return
        host_name = _PORT_PATTERN.sub("", host_header.lower()).strip("[]").removesuffix(".")
        is_allowed = host_name in self._allowed_hosts or "*" in self._allowed_hosts
        cannot_be_rebound = host_name.endswith(_RESERVED_DOMAIN_SUFFIXES) or _parse_ip_address(host_name) is not None
        if is_allowed or cannot_be_rebound:
            self._accepted_host_header = host_header
            return
        # On a network, clients use host names that are unknown here. Only a browser sends Origin with a POST.
        local_address, _port = scope.get("server") or ("", None)
        if "origin" in headers or is_loopback(local_address):
            message = (
                f"this server does not accept the host name {host_name!r}: start it with --allow-host or --api-key"
            )
            raise ForbiddenError(message, code="host_not_allowed")


def _check_same_origin(origin: str, headers: Headers) -> None:
    """Reject a cross-origin request. CORS only hides the response, and a form or text POST has no preflight."""
    if fetch_site := headers.get("sec-fetch-site"):  # set by the browser; survives a proxy that rewrites Host
        is_same_origin = fetch_site in ("same-origin", "none")
    else:
        host = headers.get("host", "").lower()
        is_same_origin = host != "" and origin.lower().partition("://")[2] == host
    if not is_same_origin:
        message = f"a page on {origin} may not use this server: start it with --allow-origin"
        raise ForbiddenError(message, code="origin_not_allowed")


def _get_provided_keys(headers: Headers) -> tuple[str, str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")


def _index_api_keys(keys: Sequence[str] | Mapping[str, str]) -> dict[bytes, _KeyIdentity]:
    """Validate `keys`, and return their identities by digest.

    A named key's owner derives from its name, so that its data survives a key rotation. An unnamed key is labelled by
    its position, which can change, so its owner derives from the key.
    """
    if not keys:
        raise SetupError("--api-key has no keys: add one, or remove the setting to serve without authentication")
    if isinstance(keys, Mapping):
        keys_by_name = {unicodedata.normalize("NFC", name): key for name, key in keys.items()}
        if len(keys_by_name) < len(keys):
            raise SetupError("--api-key: two keys have the same name")
        if not all(map(_KEY_NAME_PATTERN.fullmatch, keys_by_name)):  # not quoted: the name and the key may be swapped
            raise SetupError("--api-key: a key's name must be 1 to 64 letters, digits or ._@+-, with no spaces")
    else:
        keys_by_name = {f"key-{number}" if len(keys) > 1 else "": key for number, key in enumerate(keys, 1)}
    identities: dict[bytes, _KeyIdentity] = {}
    for name, key in keys_by_name.items():
        if not _API_KEY_PATTERN.fullmatch(key):
            suffix = f": check {name}" if name else ""
            raise SetupError(f"--api-key must be one or more printable ASCII characters, with no spaces{suffix}")
        if (digest := _hash_api_key(key)) in identities:
            raise SetupError(f"--api-key: {identities[digest].name} and {name} have the same value")
        owner = _derive_owner(f"name:{name}".encode() if isinstance(keys, Mapping) else digest)
        identities[digest] = _KeyIdentity(name, owner)
    return identities


def _derive_owner(identifier: bytes) -> str:
    return hashlib.sha256(b"owner:" + identifier).hexdigest()


def _hash_api_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _normalize_origin(text: str) -> str:
    """Validate an origin and normalize it as a browser does: lowercase, with no default port or trailing slash."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN_PATTERN.fullmatch(origin):
        raise SetupError(f"--allow-origin {text!r} is not an origin, such as http://localhost:3000, or *")
    if default_port := _DEFAULT_PORT_PATTERN.fullmatch(origin):
        return default_port[1] or default_port[2]
    return origin


def _normalize_host(text: str) -> str:
    if text != "*" and not _HOST_PATTERN.fullmatch(text):
        raise SetupError(f"--allow-host {text!r} is not a name with no scheme or port, such as llm.example.com, or *")
    return text.lower().removesuffix(".")


def is_loopback(name: str) -> bool:
    address = _parse_ip_address(name)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
