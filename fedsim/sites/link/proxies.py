"""The proxy through which a site leaves its hospital: which one the machine names, and why it failed."""

import re
import urllib.request

import httpx

from fedsim.errors import SettingsError
from fedsim.sites.cards import address_text, is_loopback


def proxy_for(host: str, port: int) -> httpx.Proxy | None:
    """Return the proxy that HTTPS_PROXY, ALL_PROXY or the system names for the hub, unless it is exempt.

    httpx would read these by itself, but fails on entries that do not concern the hub, such as `[::1]`.
    """
    proxies = urllib.request.getproxies()
    url = proxies.get("https") or proxies.get("all")
    spellings = (host, address_text(host, port))
    if not url or is_loopback(host) or any(map(urllib.request.proxy_bypass, spellings)):
        return None
    try:
        proxy = httpx.Proxy(url if "://" in url else f"http://{url}")
        if proxy.url.host and (proxy.url.port or 0) < 2**16:
            return proxy
    except (ValueError, httpx.InvalidURL):
        pass
    # The address is not quoted, since it may hold a password.
    raise SettingsError(
        f"The proxy in {'HTTPS_PROXY' if proxies.get('https') else 'ALL_PROXY'} cannot be used. Write it as "
        "http://HOST:PORT, or with https or socks5 in the place of http. To dial the hub directly, add "
        f"{host} to NO_PROXY."
    )


def proxy_trouble(proxy: httpx.Proxy, hub: str, error: Exception) -> str:
    """Explain to a site's owner why the `hub` could not be reached through the proxy."""
    name, message = f"The proxy {proxy.url.netloc.decode()}", str(error)
    if not isinstance(error, httpx.ProxyError):
        return f"{name} cannot be reached, or has cut the connection to {hub}."
    # httpx tells an HTTP proxy's status, or a SOCKS proxy's reply, only in its message.
    status = found[0] if (found := re.match(r"\d{3}\b", message)) else ""
    if status in ("401", "407") or re.match("Requested|Invalid username", message):
        return (
            f"{name} asks for a login, or refuses the one given{status and f' (HTTP {status})'}. Name it as "
            "in HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT, and serve again."
        )
    if status.startswith("5") or not (status or "not allowed" in message):
        return (
            f"{name} cannot reach the hub at {hub}{status and f' (HTTP {status})'}. The hub is not running, "
            "or a firewall is in the way."
        )
    return (
        f"{name} refuses to connect to {hub}{status and f' (HTTP {status})'}. Ask your IT staff to allow "
        "that host and port."
    )
