"""The coordinator's certificate authority, and the TLS certificates that it issues.

A client's subject holds its name, its role and the id of its enrolment. The authority writes all
three itself, and takes nothing from a signing request but the key.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.pem import key_from_pem, key_to_pem

CLOCK_TOLERANCE = timedelta(minutes=5)
_AUTHORITY_LIFETIME = timedelta(days=3650)
_SUBJECT = (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.SERIAL_NUMBER)
_PEM = serialization.Encoding.PEM
_END = "-----END CERTIFICATE-----"


class Role(StrEnum):
    INVITATION = "invitation"
    SILO = "silo"
    VIEWER = "viewer"
    ADMIN = "admin"


@dataclass(frozen=True)
class Subject:
    name: str
    role: Role
    enrolment: str
    """Renewal keeps it. Enrolling again changes it, which ends all earlier certificates."""


class TlsKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey | None = None) -> None:
        self.private = key or ec.generate_private_key(ec.SECP256R1())

    @classmethod
    def from_pem(cls, pem: str) -> Self:
        complaint = "the TLS key is not an elliptic-curve key in PEM form"
        return cls(key_from_pem(pem, ec.EllipticCurvePrivateKey, complaint))  # type: ignore[type-abstract]

    def to_pem(self) -> str:
        return key_to_pem(self.private)

    def signing_request(self) -> str:
        builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
        return builder.sign(self.private, hashes.SHA256()).public_bytes(_PEM).decode()


class Certificate:
    def __init__(self, pem: str) -> None:
        try:
            self.x509 = x509.load_pem_x509_certificate(pem.encode())
            # Names are parsed only when they are first read.
            self.name, self.issuer = self.x509.subject.rfc4514_string(), self.x509.issuer.rfc4514_string()
        except (ValueError, TypeError, KeyError, x509.InvalidVersion):
            raise SecurityError("a certificate is not in PEM form, or is damaged") from None
        self.pem = pem

    @classmethod
    def all_in(cls, pem: str) -> list[Self]:
        """At least one."""
        return [cls(each + _END + "\n") for each in pem.split(_END)[:-1]] or [cls(pem)]

    @property
    def expires(self) -> datetime:
        return self.x509.not_valid_after_utc

    @property
    def renewal_due(self) -> datetime:
        """After a third of its life, so that a long outage still leaves time."""
        issued = self.x509.not_valid_before_utc + CLOCK_TOLERANCE
        return issued + (self.expires - issued) / 3

    @property
    def subject(self) -> Subject:
        try:
            name, role, enrolment = (
                self.x509.subject.get_attributes_for_oid(oid)[0].value for oid in _SUBJECT
            )
            return Subject(str(name), Role(str(role)), str(enrolment))
        except (IndexError, ValueError):
            raise SecurityError("the certificate names no member and role") from None

    def check(self, *, authority: "Certificate", key: TlsKey) -> None:
        try:
            self.x509.verify_directly_issued_by(authority.x509)
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
            raise SecurityError("the certificate was not issued by the authority beside it") from None
        if self.x509.public_key() != key.private.public_key():
            raise SecurityError("the certificate does not belong to the key beside it")


@dataclass(frozen=True)
class Authority:
    key: TlsKey
    certificate: Certificate

    @classmethod
    def generate(cls, lifetime: timedelta = _AUTHORITY_LIFETIME) -> Self:
        key = TlsKey()
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedkg {x509.random_serial_number():x}")])
        public = key.private.public_key()
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        builder = (
            _builder(name, name, public, lifetime)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )
        return cls(key, _signed(builder, key))

    def issue_client(self, signing_request: str, subject: Subject, lifetime: timedelta) -> Certificate:
        values = (subject.name, subject.role.value, subject.enrolment)
        name = x509.Name(
            [x509.NameAttribute(oid, value) for oid, value in zip(_SUBJECT, values, strict=True)]
        )
        builder = self._leaf(name, _requested_key(signing_request), lifetime, ExtendedKeyUsageOID.CLIENT_AUTH)
        return _signed(builder, self.key)

    def issue_server(self, key: TlsKey, hosts: Sequence[str], lifetime: timedelta) -> Certificate:
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedkg coordinator")])
        builder = self._leaf(name, key.private.public_key(), lifetime, ExtendedKeyUsageOID.SERVER_AUTH)
        names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
        return _signed(builder.add_extension(names, critical=False), self.key)

    def _leaf(
        self, name: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta, use: x509.ObjectIdentifier
    ) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.private.public_key())
        return (
            _builder(name, self.certificate.x509.subject, key, lifetime)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(issuer, critical=False)
        )


def self_signed(key: TlsKey, common_name: str) -> Certificate:
    """For peers that all hold this one key, and trust no other."""
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    return _signed(_builder(name, name, key.private.public_key(), _AUTHORITY_LIFETIME), key)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - CLOCK_TOLERANCE)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _signed(builder: x509.CertificateBuilder, key: TlsKey) -> Certificate:
    return Certificate(builder.sign(key.private, hashes.SHA256()).public_bytes(_PEM).decode())


def _requested_key(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        request = x509.load_pem_x509_csr(pem.encode())
        key = request.public_key() if request.is_signature_valid else None
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP256R1):
        raise SecurityError("the signing request is not a signed request for a P-256 key")
    return key


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
