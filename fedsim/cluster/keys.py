"""The server's certificate and the sites' keys."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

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
