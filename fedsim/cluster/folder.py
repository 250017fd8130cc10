"""The coordinator's folder: the server's certificate, the invitation and the charter."""

import ipaddress
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_ssh_public_key,
)

from fedsim.base import files, settings
from fedsim.base.errors import InputError
from fedsim.cluster import network, templates
from fedsim.site.charter import CHARTER, Card, Charter, Paper
from fedsim.site.settings import parse_address

INVITATION = "invitation.yaml"
LINK_PORT = 9091


class Invitation(Paper, frozen=True):
    server: str
    authority: str  # its certificate


@dataclass(frozen=True, kw_only=True)
class Cluster:
    folder: Path
    address: str  # of the gateway, as the members reach it
    link_port: settings.Count  # of the SuperLink, on loopback

    @classmethod
    def open(cls, folder: Path) -> "Cluster":
        if not (folder / "cluster.yaml").is_file():
            raise InputError(f"{folder} has no cluster.yaml. `fedsim cluster init` makes one.")
        stored = files.read_yaml(folder / "cluster.yaml")
        return cls(**settings.arguments("", stored | {"folder": folder}, cls)[0])

    def charter(self) -> Charter:
        path = self.folder / CHARTER
        return Charter.read(path) if path.exists() else Charter(members=[])


def initialise(folder: Path, address: str, link_port: int | None = None) -> Cluster:
    """Make a cluster. Of one that exists, it renews a certificate that is about to expire."""
    host, port = parse_address(address, "--address")
    if not (folder / "cluster.yaml").exists():
        _create(folder, host, port, LINK_PORT if link_port is None else link_port)
    cluster = Cluster.open(folder)
    if cluster.address != f"{host}:{port}" or link_port not in (None, cluster.link_port):
        raise InputError(
            f"{folder} was made for {cluster.address}, with --link-port {cluster.link_port}. Give "
            "that, or a new folder."
        )
    if not _is_certified(folder):
        authority, certificate, key = certificates(host)
        files.write_secret(folder / "server.key", key)
        files.write_secret(folder / "server.crt", certificate)
        files.write_secret(folder / network.AUTHORITY, authority)
    if not (folder / "executor.key").exists():
        files.write_secret(folder / "executor.key", secrets.token_bytes(32))
    authority_text = (folder / network.AUTHORITY).read_text("ascii")
    Invitation(server=cluster.address, authority=authority_text).write(folder / INVITATION)
    templates.write_service("server", folder)
    return cluster


def add_members(folder: Path, paths: list[Path]) -> Charter:
    """A card takes the place of an earlier one of its name."""
    earlier, cards = Cluster.open(folder).charter().members, list(map(_read_card, paths))
    names = {card.name for card in cards}
    kept = [card for card in earlier if card.name not in names]
    charter = Charter(members=[*kept, *dict.fromkeys(cards)]).checked()
    charter.write(folder / CHARTER)
    return charter


def _read_card(path: Path) -> Card:
    card, key = Card.read(path), None
    with suppress(ValueError):
        key = load_ssh_public_key((card.login or "").encode())
    if card.role == "site" and not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} has no valid key to log in with. Ask for the card again.")
    return card


def _create(folder: Path, host: str, port: int, link_port: int) -> None:
    if not 0 < link_port < 65536 or link_port == port:
        raise InputError(f"--link-port must be a port from 1 to 65535 other than {port}.")
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise InputError(f"{folder} is not empty, and is no cluster. Give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    described = f"format: {files.FORMAT}\naddress: {host}:{port}\nlink_port: {link_port}\n"
    files.write_text(folder / "cluster.yaml", described)


def _is_certified(folder: Path) -> bool:
    with suppress(InputError):
        is_whole = all((folder / name).exists() for name in ("server.key", "server.crt"))
        return is_whole and network.expiry(folder) > datetime.now(UTC) + network.NOTICE
    return False


# -- The server's certificate.

LIFETIME = timedelta(days=5 * 365)
KEY_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """An authority's certificate, and the server's certificate and key.

    The authority's key is thrown away, so that it can never vouch for anyone else.
    """
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    may_sign = x509.KeyUsage(**{use: use == "key_cert_sign" for use in KEY_USES})
    authority = _draft("fedsim authority", authority_key, authority_key)
    authority = authority.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
    hosts = x509.SubjectAlternativeName(map(_host_name, dict.fromkeys([host, "127.0.0.1"])))
    drafts = (
        authority.add_extension(may_sign, True),
        _draft("fedsim server", key, authority_key).add_extension(hosts, False),
    )
    first, second = (
        d.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM) for d in drafts
    )
    return first, second, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    draft = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=fedsim authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
    )
    return (
        draft.not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
