"""The server's certificate, and the tokens with which jobs report to it."""

import hashlib
import hmac
import ssl
from pathlib import Path
from typing import NamedTuple
lazy from datetime import UTC, datetime, timedelta
lazy from ipaddress import ip_address

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec

from trainshed.api.errors import Forbidden
from trainshed.files import replace_file


class Holder(NamedTuple):
    """The one attempt of one job that a token is good for."""

    namespace: str
    workload: str
    uid: str
    attempt: str


class Credentials:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            replace_file(path, self_signed(["localhost"]))
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(path)
        key, marker, rest = path.read_bytes().partition(b"-----BEGIN CERTIFICATE-----")
        self.certificate = marker + rest
        self._signing_key = hashlib.sha256(b"job tokens" + key).digest()

    def job_token(self, holder: Holder) -> bytes:
        claim = "/".join(holder).encode()
        return claim + b"/" + hmac.new(self._signing_key, claim, "sha256").hexdigest().encode()

    def holder(self, token: bytes) -> Holder:
        parts = token.decode(errors="replace").split("/")[:-1]
        if len(parts) == len(Holder._fields) and hmac.compare_digest(token, self.job_token(Holder(*parts))):
            return Holder(*parts)
        raise Forbidden("this is not a job's token")


def self_signed(names: list[str]) -> bytes:
    """A key and its certificate, in PEM. Clients trust the certificate itself."""

    def entry(name: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ip_address(name))
        except ValueError:
            return x509.DNSName(name)

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "trainshed")])
    addresses = [entry(name) for name in ("127.0.0.1", *names)]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=36_500))
        .add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
