"""Where a tenant may come from, and what is left of a client's claim."""

import pytest

from vllm_tracing import guard
from vllm_tracing.probe.hooks.tenants import MAX_TENANT_LENGTH, Tenants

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
        return Tenants(keys)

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


def test_a_claim_is_capped_and_printable(tenants):
    of_user = tenants("user").of_user
    assert of_user("x" * 10_000) == "x" * MAX_TENANT_LENGTH
    assert of_user("a\x1b[2J\nb\ud800") == "a?[2J?b?"
    assert of_user("  ") is None
