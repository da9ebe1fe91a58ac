"""Reads image bytes from a `data:` URL or fetches them from an allowlisted host. No other source is opened."""

import asyncio
import binascii
import re
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote, urljoin, urlsplit

from tailrace.errors import RequestError, SetupError

if TYPE_CHECKING:
    from yarl import URL

_SCHEMES = ("http", "https")
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 3
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_URL_SAFE_CHARACTERS = "%/?:@!$&'()*+,;=[]"
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/|\?|\Z)", re.ASCII | re.IGNORECASE)
_TOO_LARGE_MESSAGE = "the request's images exceed the size limit (--max-image-mib)"


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, max_bytes: int) -> bytes:
    """Decode a base64 `data:` URL of at most `max_bytes`. The media type is ignored, as it is often wrong."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data: URL must have the form data:image/png;base64,...")
    base64_data = text.encode(errors="replace").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if len(base64_data) * 3 // 4 > max_bytes:
        raise RequestError(_TOO_LARGE_MESSAGE)
    try:
        return binascii.a2b_base64(base64_data + b"=" * (-len(base64_data) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the image is not valid base64") from None


def validate_host(host: str) -> None:
    url = _parse_url(f"http://{host}")
    if url is None or any(character in host for character in "/@*?#"):
        raise SetupError(f"--image-host {host}: give a host's name or address, perhaps with a port, and no wildcard")


def validate_image_url(address: str, hosts: Collection[str]) -> None:
    """Validate a URL that an upstream will fetch. Its URL parser may differ, so the host must be unambiguous."""
    url = _require_allowed_host(_parse_url(address), hosts)
    if not _PLAIN_URL.match(address):
        raise RequestError(f"write the URL plainly, as {url.origin()}/..., with no user name")


async def fetch_image(address: str, hosts: Collection[str], max_bytes: int, deadline: float) -> bytes:
    """Download `address` by `deadline`, in event loop time. Uses no proxy, and none of the client's headers."""
    url = _require_allowed_host(_parse_url(address), hosts)

    import aiohttp  # an in-process engine has no other use for it

    try:
        async with asyncio.timeout_at(deadline), aiohttp.ClientSession(auto_decompress=False) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as response:
                    if response.status in _REDIRECT_STATUSES:
                        url = _require_allowed_host(_parse_url(response.headers.get("Location", ""), url), hosts)
                        continue
                    if response.status != 200:
                        raise RequestError(f"the image's host answered with status {response.status}")
                    try:
                        await response.content.readexactly(max_bytes + 1)
                    except asyncio.IncompleteReadError as short_read:
                        return short_read.partial
                    raise RequestError(_TOO_LARGE_MESSAGE)
    except TimeoutError:
        raise RequestError("the image download timed out") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
        raise RequestError(f"the image could not be fetched ({type(error).__name__})") from None
    raise RequestError(f"the image URL exceeded the limit of {_MAX_REDIRECTS} redirects")


def _parse_url(address: str, base: "URL | None" = None) -> "URL | None":
    """Parse an HTTP(S) URL, or return None. Uses aiohttp's parser, so the validated host is the requested host."""
    from yarl import URL

    with suppress(ValueError):
        url = URL(address := urljoin(str(base), address) if base else address)
        if url.scheme in _SCHEMES and url.raw_host and url.port:
            parts = urlsplit(address)  # yarl would decode escapes such as `%2F`, which invalidates a signed URL
            path, query = (quote(part, safe=_URL_SAFE_CHARACTERS) for part in (parts.path, parts.query))
            return URL.build(
                scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
            )
    return None


def _require_allowed_host(url: "URL | None", hosts: Collection[str]) -> "URL":
    """Return `url` if its host is in `hosts`, else raise. An entry with no port allows only the default port."""
    if url is None:
        raise RequestError("send the image in a data: URL; this server reads no files, paths or file ids")
    allowed_urls = (_parse_url(f"{url.scheme}://{host}") for host in hosts)
    if not any(
        allowed_url and (allowed_url.raw_host, allowed_url.port) == (url.raw_host, url.port)
        for allowed_url in allowed_urls
    ):
        host = url.host_port_subcomponent
        raise RequestError(f"this server fetches no images from {host!s:.100}: send a data: URL, or see --image-host")
    return url
