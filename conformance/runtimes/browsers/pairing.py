"""Start the server for a remote device, and build the instructions for connecting to it."""

import io
import ipaddress
import socket
import ssl
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path

import psutil
import segno

from conformance.errors import UsageError
from conformance.runtimes.browsers.device_server import DeviceServer
from conformance.toolchains.machine import Machine

_INSTRUCTIONS_HEADER = (
    "Open this address in the device's browser, and keep the page in the foreground:"
)
_LOOPBACK_INSTRUCTIONS = """\
It works only on this machine. For another device, forward the port, or use --listen:
    adb reverse tcp:{port} tcp:{port}
    ssh -N -L {port}:127.0.0.1:{port} THIS_MACHINE"""
_NETWORK_INSTRUCTIONS = """\
The model and its inputs are now on the network, for the first device that opens this address.
The browser will warn of the certificate, which was made for this job. Its SHA-256 is
    {fingerprint}"""


def open_server(machine: Machine, log: Path) -> tuple[DeviceServer, str]:
    """Start a DeviceServer, and return it with the connection instructions for the user."""
    if machine.listen is None:
        server = DeviceServer(machine.status, log)
        urls = [server.get_url("")]
        instructions = _LOOPBACK_INSTRUCTIONS.format(port=server.server_port)
    else:
        host, port = machine.listen
        try:
            hostnames = _list_hostnames(host)
            tls, fingerprint = create_self_signed_context(
                hostnames, machine.pool.create_temp_directory()
            )
            server = DeviceServer(machine.status, log, (host, port), tls)
        except (OSError, ValueError) as error:
            raise UsageError(f"--listen cannot use {host}, port {port or 'any'}: {error}") from None
        hosts = (f"[{name}]" if ":" in name else name for name in hostnames)
        urls = [f"https://{url_host}:{server.server_port}/{server.secret}/" for url_host in hosts]
        instructions = _NETWORK_INSTRUCTIONS.format(fingerprint=fingerprint)
    return server, "\n".join(
        [
            _INSTRUCTIONS_HEADER,
            *(f"    {url}" for url in urls),
            _render_qr_code(urls[0]),
            instructions,
        ]
    )


def create_self_signed_context(hostnames: list[str], directory: Path) -> tuple[ssl.SSLContext, str]:
    """Return a TLS context with a new certificate for `hostnames`, and its SHA-256 fingerprint."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(timezone.utc)
    # Firefox stores certificate exceptions by issuer, so each job has a unique issuer.
    serial = x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"conformance {serial:x}")])
    addresses = {name: _parse_ip_address(name) for name in hostnames}
    hosts = [x509.IPAddress(ip) if ip else x509.DNSName(name) for name, ip in addresses.items()]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial)
        # Allow for clock skew on the device.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=7))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    no_encryption = serialization.NoEncryption()
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    # Python reads a key only from a file.
    key_path = directory / "key.pem"
    key_path.write_bytes(key_bytes + certificate.public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key_path)
    key_path.unlink()
    return context, certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _list_hostnames(host: str) -> list[str]:
    """Return `[host]`, or the interfaces' addresses if `host` is a wildcard such as 0.0.0.0."""
    bind_address = _parse_ip_address(host)
    if bind_address is None or not bind_address.is_unspecified:
        return [host]
    family = socket.AF_INET6 if bind_address.version == 6 else socket.AF_INET
    active_interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    ip_addresses = [
        ipaddress.ip_address(address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        # Browsers reject an address with a zone ID ("%eth0").
        if name in active_interfaces and address.family == family and "%" not in address.address
    ]
    return [str(address) for address in ip_addresses if not address.is_loopback] or ["localhost"]


def _render_qr_code(url: str) -> str:
    buffer = io.StringIO()
    supports_unicode = (sys.stderr.encoding or "utf").lower().startswith("utf")
    segno.make(url, error="l", micro=False).terminal(buffer, border=2, compact=supports_unicode)
    return buffer.getvalue().rstrip("\n")
