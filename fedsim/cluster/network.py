"""How a member reaches the server: over TLS under the study's own authority, and by any proxy."""

import ipaddress
import ssl
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from cryptography import x509

from fedsim.base import console
from fedsim.base.errors import InputError, RunError

AUTHORITY = "ca.crt"  # in the folder of the server, and of each member
TIMEOUT = 60.0  # seconds in which a piece of a message must pass
NOTICE = timedelta(days=90)  # before the certificate expires
RENEW = (
    "The coordinator renews it by running `fedsim cluster init` again, and each member then runs "
    "`fedsim cluster join` with the new invitation. That keeps every key, record and ledger."
)


def client(address: str, folder: Path) -> httpx.Client:
    try:
        trusted = ssl.create_default_context(cafile=folder / AUTHORITY)
    except (ssl.SSLError, FileNotFoundError):
        raise _damaged(folder) from None
    proxy = proxy_for(address)
    try:
        return httpx.Client(
            base_url=f"https://{address}",
            verify=trusted,
            timeout=TIMEOUT,
            proxy=proxy,
            trust_env=False,  # httpx would fail on variables that aren't about this address
        )
    except (ValueError, httpx.InvalidURL):
        raise InputError(
            "The proxy in https_proxy or all_proxy can't be used. Give it as http://HOST:PORT or "
            "socks5://HOST:PORT, or add the server to no_proxy."
        ) from None


def proxy_for(address: str) -> str | None:
    host, proxies = address.rpartition(":")[0], urllib.request.getproxies()
    if host in ("127.0.0.1", "localhost") or urllib.request.proxy_bypass(address):
        return None
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):  # either may be a name
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    proxy = proxies.get("https") or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def is_untrusted(error: Exception) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in str(error)


def unreachable(address: str, error: Exception) -> RunError:
    if is_untrusted(error):
        return RunError(
            f"What answers at {address} does not have this study's certificate ({error}). If that "
            "was renewed, run `fedsim cluster join` with the new invitation. Otherwise check the "
            "address, and that no proxy replaces certificates."
        )
    if isinstance(error, httpx.HTTPStatusError):
        return RunError(
            f"The gateway at {address} answers, but the server behind it does not (HTTP status "
            f"{error.response.status_code}). Have `fedsim cluster server` started again."
        )
    way = " through the proxy" if proxy_for(address) else ""
    return RunError(
        f"{address} can't be reached{way} ({error}). Is `fedsim cluster server` running, and its "
        "port open?"
    )


def expiry(folder: Path) -> datetime:
    """The server's certificate expires together with the authority's."""
    try:
        return x509.load_pem_x509_certificate((folder / AUTHORITY).read_bytes()).not_valid_after_utc
    except (ValueError, FileNotFoundError):
        raise _damaged(folder) from None


def check_expiry(folder: Path) -> None:
    last, now = expiry(folder), datetime.now(UTC)
    if last < now:
        raise InputError(f"The study's certificate expired on {last:%Y-%m-%d}. {RENEW}")
    if last < now + NOTICE:
        console.warn(f"The study's certificate expires on {last:%Y-%m-%d}. {RENEW}")


def _damaged(folder: Path) -> InputError:
    return InputError(
        f"{folder / AUTHORITY} is missing or damaged. A member gets it back by running `fedsim "
        "cluster join` again, and the coordinator by running `fedsim cluster init` again."
    )
