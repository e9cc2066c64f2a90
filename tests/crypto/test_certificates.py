from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedkg_crypto.certificates import Authority, Certificate, Role, Subject, TlsKey
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.identity import IdentityKey

pytestmark = pytest.mark.promises

AUTHORITY, HOUR, NORTH = Authority.generate(), timedelta(hours=1), Subject("north", Role.SILO, "1")


def test_only_the_key_is_taken_from_a_signing_request():
    key = TlsKey()
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string("CN=owner,OU=admin"))
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key.private, hashes.SHA256())
    )
    issued = AUTHORITY.issue_client(request.public_bytes(serialization.Encoding.PEM).decode(), NORTH, HOUR)
    issued.check(authority=AUTHORITY.certificate, key=TlsKey.from_pem(key.to_pem()))
    assert issued.subject == NORTH
    assert not issued.x509.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    assert issued.expires - issued.renewal_due == timedelta(minutes=40)


def test_a_certificate_must_fit_its_key_and_authority():
    key = TlsKey()
    issued = AUTHORITY.issue_client(key.signing_request(), NORTH, HOUR)
    with pytest.raises(SecurityError, match="authority"):
        issued.check(authority=Authority.generate().certificate, key=key)
    with pytest.raises(SecurityError, match="key"):
        issued.check(authority=AUTHORITY.certificate, key=TlsKey())


def test_the_servers_certificate_has_every_name_and_is_nobodys_membership():
    issued = AUTHORITY.issue_server(TlsKey(), ["hub.example", "127.0.0.1", "::1"], HOUR)
    names = issued.x509.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.DNSName) == ["hub.example"]
    assert len(names.get_values_for_type(x509.IPAddress)) == 2
    with pytest.raises(SecurityError):
        _ = issued.subject


@pytest.mark.parametrize(
    "read",
    [
        lambda: Certificate("junk"),
        lambda: TlsKey.from_pem("junk"),
        lambda: TlsKey.from_pem(IdentityKey.generate().to_pem()),
        lambda: IdentityKey.from_pem("junk"),
        lambda: IdentityKey.from_pem(TlsKey().to_pem()),
        lambda: AUTHORITY.issue_client("junk", NORTH, HOUR),
        lambda: AUTHORITY.issue_client(
            TlsKey(ec.generate_private_key(ec.SECP192R1())).signing_request(), NORTH, HOUR
        ),
    ],
)
def test_malformed_material_is_refused(read):
    with pytest.raises(SecurityError):
        read()
