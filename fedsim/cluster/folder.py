"""A cluster's folder, on the server's host, and the bundles that it hands to the sites."""

import ipaddress
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from fedsim.base import files, settings
from fedsim.base.errors import InputError, listed
from fedsim.data.spelling import natural_categories
from fedsim.site.budget import Ledger
from fedsim.site.keys import MOST_SITES
from fedsim.site.settings import parse_address

# -- The server's certificate and the sites' keys.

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


def node_keys() -> tuple[bytes, bytes]:
    """Private and public, in the form that Flower takes."""
    key = ec.generate_private_key(ec.SECP384R1())
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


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


# -- The folder and the bundles.

SITE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,31}")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    folder: Path
    address: str  # of the gateway, as the sites reach it
    link_port: settings.Count  # of the SuperLink, on loopback

    @classmethod
    def open(cls, folder: Path) -> "Cluster":
        if not (folder / "cluster.yaml").is_file():
            raise InputError(f"{folder} has no cluster.yaml. `fedsim cluster init` makes one.")
        stored = files.read_yaml(folder / "cluster.yaml")
        return cls(**settings.arguments("", stored | {"folder": folder}, cls)[0])

    @property
    def sites(self) -> list[str]:
        """In natural order, which numbers their clients."""
        return in_order([path.stem for path in self.folder.glob("keys/*.pub")])

    def public_key(self, site: str) -> Path:
        return self.folder / "keys" / f"{site}.pub"

    def bundle(self, site: str) -> Path:
        return self.folder / "sites" / site


def in_order(names: list[str]) -> list[str]:
    return natural_categories(np.arange(len(names)), names).categories.tolist() if names else []


def initialise(folder: Path, address: str, sites: list[str], link_port: int) -> Cluster:
    """Make a cluster, or add sites to one. Nothing is ever overwritten."""
    host, port = parse_address(address, "--address")
    if not 0 < link_port < 65536 or link_port == port:
        raise InputError(f"--link-port must be a port from 1 to 65535 other than {port}.")
    exists = (folder / "cluster.yaml").exists()
    _check_names(sites, Cluster.open(folder).sites if exists else [])
    try:
        if not exists:
            _create(folder, host, port, link_port)
        cluster = Cluster.open(folder)
        if cluster.address != f"{host}:{port}":
            raise InputError(
                f"{folder} was made for {cluster.address}. Give that, or a new folder."
            )
        for site in sites:
            _add_site(cluster, site)
    except OSError as error:
        raise InputError(f"The cluster's files can't be written: {error}.") from None
    return cluster


def _check_names(new: list[str], old: list[str]) -> None:
    if bad := [name for name in new if not SITE_NAME.fullmatch(name)]:
        raise InputError(
            f"These can't name a site: {listed(map(repr, bad))}. Use up to 32 letters, digits, "
            "dots, dashes and underscores, and begin with a letter or digit."
        )
    lower = [name.lower() for name in [*old, *new]]
    if len(lower) > MOST_SITES:
        raise InputError(
            f"A cluster can have up to {MOST_SITES} sites. A site can host many clients."
        )
    if twice := [name for name in dict.fromkeys(new) if lower.count(name.lower()) > 1]:
        raise InputError(f"The cluster would have two sites named {listed(twice)}. Name each once.")


def _create(folder: Path, host: str, port: int, link_port: int) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and is no cluster. Give a new folder.")
    authority, certificate, key = certificates(host)
    listen = f"{host}:{port}" if _is_loopback(host) else port
    described = f"format: {files.FORMAT}\naddress: {host}:{port}\nlink_port: {link_port}\n"
    _write(
        folder,
        {
            "ca.crt": authority,
            "server.crt": certificate,
            "server.key": key,
            "executor.key": secrets.token_bytes(32),
            "nginx.conf": _filled("nginx.conf", listen=listen, link_port=link_port),
            "cluster.yaml": described.encode(),
        },
    )


def _add_site(cluster: Cluster, name: str) -> None:
    if cluster.bundle(name).exists():
        raise InputError(
            f"{cluster.bundle(name)} is left from an earlier site of that name. Move it away. "
            "A site that comes back must keep its own ledger.json."
        )
    private, public = node_keys()
    bundle = {
        "site.yaml": _filled("site.yaml", format=files.FORMAT, name=name, address=cluster.address),
        "ca.crt": (cluster.folder / "ca.crt").read_bytes(),
        "node.key": private,
        "ledger.json": Ledger.EMPTY.encode(),
    }
    _write(cluster.bundle(name), bundle)
    _write(cluster.public_key(name).parent, {cluster.public_key(name).name: public})


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    for name, content in contents.items():
        (folder / name).touch(mode=0o600, exist_ok=False)
        (folder / name).write_bytes(content)


def _filled(template: str, **values: object) -> bytes:
    text = (resources.files("fedsim.cluster") / "templates" / template).read_text("utf-8")
    return Template(text).substitute(values).encode()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
