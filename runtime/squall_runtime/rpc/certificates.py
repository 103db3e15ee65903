"""Creates a run's certificate authority (CA) and a TLS certificate for each node, whose common name is the node's."""

import datetime
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from squall_core.errors import BadInput
from squall_runtime.rpc.transport import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE

_VALIDITY_PERIOD = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)


def write_certificates(nodes: Iterable[str], output_directory: Path) -> None:
    """Write each node's bundle (CA certificate, node certificate and private key) to `output_directory/<node>/`.

    The CA's key is never stored, so no node can be added later.
    """
    authority_key, authority_name = ec.generate_private_key(ec.SECP256R1()), _build_name("squall run")
    now = datetime.datetime.now(datetime.UTC)

    def issue_certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        return (
            x509.CertificateBuilder()
            .issuer_name(authority_name)
            .subject_name(subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _VALIDITY_PERIOD)
            .add_extension(extension, critical=True)
            .sign(authority_key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    authority_pem = issue_certificate(authority_name, authority_key, x509.BasicConstraints(ca=True, path_length=0))
    for node in nodes:
        key = ec.generate_private_key(ec.SECP256R1())
        bundle = {
            AUTHORITY_FILE: authority_pem,
            CERTIFICATE_FILE: issue_certificate(
                _build_name(node), key, x509.SubjectAlternativeName([x509.DNSName(node)])
            ),
            KEY_FILE: key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
        }
        (output_directory / node).mkdir(mode=0o700, parents=True, exist_ok=True)
        for file_name, content in bundle.items():
            with open(output_directory / node / file_name, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(content)


def read_common_name(bundle_directory: Path) -> str:
    """Return the node name in a bundle's certificate. Raise BadInput if it is unreadable or not currently valid."""
    path = bundle_directory / CERTIFICATE_FILE
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "not a PEM certificate"
        raise BadInput(f"{path}: {reason}. Copy this node's directory from the output of `squall certs`.") from None
    valid_from, valid_until = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not valid_from <= (now := datetime.datetime.now(datetime.UTC)) <= valid_until:
        raise BadInput(
            f"{path}: the certificate is valid from {valid_from:%Y-%m-%d} to {valid_until:%Y-%m-%d}, but this "
            f"machine's clock reads {now:%Y-%m-%d %H:%M} UTC. Set the clock, as with `sudo timedatectl set-ntp true`. "
            "If the clock is correct, create new bundles for all nodes with `squall certs`."
        )
    return str(certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
