"""The key, and web pages from other origins. Whatever its headers say, every request goes to loopback."""

import pytest
import servers
from servers import refusal
from starlette.datastructures import Headers

from sluice.errors import InputError
from sluice.server.http.access import Access

TEXT = "/v1/completions"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture(scope="module")
def unlocked():
    with servers.scripted(origins=["HTTPS://Chat.Example:443/", "app://notes"]) as server:
        yield server


@pytest.fixture(scope="module")
def locked():
    with servers.scripted(key="sesame") as server:
        del server.http.headers["authorization"]
        yield server


def post(server, **headers):
    return server.http.post(
        TEXT, content='{"prompt": "a"}', headers={"content-type": "text/plain", **headers}
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "Bearer sesame"},
        {"authorization": "bearer  sesame"},
        {"x-api-key": "sesame", "authorization": "Bearer other"},
        {"x-api-key": "sesame", "host": "models.example"},
    ],
)
def test_the_key_is_accepted(locked, headers):
    assert post(locked, **headers).status_code == 200


@pytest.mark.parametrize("given", [b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer s\xe9same"])
def test_a_wrong_key_is_refused(locked, given):
    assert refusal(post(locked, authorization=given), 401).code == "invalid_api_key"


def test_only_health_and_preflights_need_no_key(locked):
    for path in "/v1/models", "/metrics", "/tokenize", "/absent", "/health/":
        refusal(locked.http.get(path), 401)
    assert locked.http.get("/health").json() == {"status": "ok"}
    origin = "http://localhost:3000"
    response = locked.http.options(TEXT, headers={"origin": origin, **PREFLIGHT})
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (204, "authorization")
    assert post(locked, origin=origin).headers["access-control-allow-origin"] == origin  # it can read the 401


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:80", "https://chat.example", "tauri://a"],
)
def test_local_and_listed_origins_are_allowed(unlocked, origin):
    response = post(unlocked, origin=origin)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        "null",
        "http://chat.example",
        "http://localhost.example",
        "http://127.0.0.1.example",
        "http://192.0.2.1",
    ],
)
def test_another_origin_starts_no_work(unlocked, origin):
    before = len(unlocked.engine.started)
    for response in (
        post(unlocked, origin=origin),
        unlocked.http.options(TEXT, headers={"origin": origin, **PREFLIGHT}),
    ):
        assert refusal(response, 403).code == "origin_not_allowed"
        assert "access-control-allow-origin" not in response.headers
    assert len(unlocked.engine.started) == before


def test_the_servers_own_page_may_call_it_unless_its_name_could_be_rebound(unlocked, locked):
    by_address, by_name = (
        {"host": host, "origin": f"http://{host}"} for host in ("192.0.2.1:80", "pc.example")
    )
    assert post(unlocked, **by_address).status_code == 200
    assert refusal(post(unlocked, **by_name), 403).code == "origin_not_allowed"
    assert post(locked, **by_name, authorization="Bearer sesame").status_code == 200


def test_a_rebound_host_name_is_refused(unlocked):
    for host in "page.example:8080", "localhost.example":
        assert (
            refusal(unlocked.http.get("/v1/models", headers={"host": host}), 403).code == "host_not_allowed"
        )
    for host in "LOCALHOST:8080", "[::1]:8080", "host.docker.internal:8080":
        assert post(unlocked, host=host).status_code == 200


def test_a_wildcard_allows_any_origin_and_a_public_bind_any_host():
    assert Access(origins=["*"]).allows("null") and not Access().allows("null")
    Access(loopback=False).check_caller(Headers({"host": "models.example"}))


@pytest.mark.parametrize("settings", [{"key": ""}, {"key": "a b"}, {"origins": ["chat.example"]}])
def test_a_bad_key_or_origin_setting_is_refused(settings):
    with pytest.raises(InputError, match="; "):
        Access(**settings)
