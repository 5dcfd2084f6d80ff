"""Where a tenant may come from, and what is left of a client's claim."""

from urllib.parse import quote

import pytest

from vllm_tracing import guard
from vllm_tracing.probe.hooks.headers import HeaderReader
from vllm_tracing.probe.hooks.tenants import MAX_TENANT_LENGTH, TenantSource

HEADERS = {
    "x-team": "search",
    "baggage": "other=1, team=ads%20eu;property",
    "authorization": "Bearer b",
    "x-api-key": "secret",
}


@pytest.fixture
def tenants(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(guard, "_last_logged", {})

    def make(source, keys=("a", "b")):
        monkeypatch.setenv("TRACE_VLLM_TENANT", source)
        return TenantSource(keys)

    return make


@pytest.mark.parametrize(
    ("source", "of_headers", "of_body"),
    [
        ("", None, None),
        ("header:X-Team", "search", None),
        ("header:x-absent", None, None),
        ("baggage:team", "ads eu", None),
        ("api_key", "key-2", None),
        ("user", None, "ann"),
    ],
)
def test_only_the_named_source_counts(tenants, source, of_headers, of_body):
    chosen = tenants(source)
    assert (chosen.in_headers(HEADERS), chosen.of_user("ann")) == (of_headers, of_body)


@pytest.mark.parametrize(
    "source", ["header:Authorization", "header:x-api-key", "header:x_api_key", "header:", "team"]
)
def test_a_credential_or_an_unknown_source_is_refused_with_a_warning(tenants, source, capsys):
    assert tenants(source).in_headers(HEADERS) is None
    assert "TRACE_VLLM_TENANT" in capsys.readouterr().err


@pytest.mark.parametrize("offered", ["Bearer c", "Basic b", "b", "Bearer é", ""])
def test_a_key_that_the_server_would_refuse_has_no_tenant(tenants, offered):
    assert tenants("api_key").in_headers({"authorization": offered}) is None


def test_api_key_warns_on_a_server_without_keys(tenants, capsys):
    assert tenants("api_key", keys=[]).in_headers(HEADERS) is None
    assert "no --api-key" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["header:x-team", "baggage:team"])
def test_names_in_utf_8_are_kept_and_no_two_become_one(tenants, source):
    def tenant_of(name):
        raw = [(b"x-team", name), (b"baggage", b"team=" + quote(name).encode())]
        return tenants(source).in_headers(HeaderReader(None).wanted(raw))

    names = ["Müller", "ВТБ", "ВУБ", "東京"]
    assert [tenant_of(name.encode()) for name in names] == names
    in_latin_1 = [tenant_of(name.encode("latin-1")) for name in ("Müller", "Möller")]
    assert in_latin_1 == [r"M\xfcller", r"M\xf6ller"]


CREDENTIALS = """x-jwt helicone-auth x-litellm-key proxy-authorization x-goog-api-key set-cookie
    x-amzn-oidc-data x-amzn-oidc-accesstoken x-hub-signature-256 x-token-v2 x-vault-secret-id
    cf-access-client-secret x-csrf x-session user.password ocp-apim-subscription-key""".split()
OTHERS = """x-tenant x-author x-monkey x-session-id session.id idempotency-key x-max-tokens
    x-auth-request-user x-auth-user-id x-api-key-id x-litellm-key-alias user-agent""".split()


@pytest.mark.parametrize("variable", ["TRACE_VLLM_REQUEST_HEADERS", "TRACE_VLLM_BAGGAGE_KEYS"])
def test_a_credential_is_known_by_the_words_of_its_name(tenants, monkeypatch, capsys, variable):
    names = CREDENTIALS + OTHERS
    monkeypatch.setenv(variable, ",".join(names))
    sent = {**dict.fromkeys(names, "x"), "baggage": ",".join(f"{name}=x" for name in names)}
    copied = [name for found in HeaderReader().attributes(sent).values() for name in found]
    assert copied == OTHERS
    assert capsys.readouterr().err.count("holds a credential") == len(CREDENTIALS)


def test_a_claim_is_capped_and_printable(tenants):
    of_user = tenants("user").of_user
    one, other = of_user("x" * 10_000 + "1"), of_user("x" * 10_000 + "2")
    assert len(one) == len(other) == MAX_TENANT_LENGTH and one != other and one[:50] == "x" * 50
    assert of_user("a\x1b[2J\nb\ud800") == "a?[2J?b?"
    assert of_user("  ") is None
