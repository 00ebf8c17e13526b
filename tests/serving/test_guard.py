"""Foreign hosts and other sites' pages. They are only headers, sent to our own servers."""

import socket

import httpx
import pytest

from emdr2_hf.serving.guard import Access

BODY = {"question": "Why?"}
FOLLOWED_LINK = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}


def test_both_servers_refuse_foreign_hosts_and_origins(site):
    hosts = ["elsewhere.example", "localhost.elsewhere.example", "127.0.0.1.example", "x@localhost", "192.0.2.1", "["]
    origins = ["https://elsewhere.example", "null", "http://127.0.0.1:1", "http://localhost"]
    foreign = [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in origins]
    foreign += [{"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}]
    for url, route in ((site.url, "/answer"), (site.review, "/dismiss")):
        with httpx.Client(base_url=url) as client:
            for headers in foreign:
                assert client.get("/?q=Why", headers=headers).status_code == 403, headers
                assert client.post(route, json=BODY, headers=headers).status_code == 403, headers
            assert client.post(route, json=BODY, headers=FOLLOWED_LINK).status_code == 403
            for headers in ({"Host": "localhost:1"}, {"Host": "[::1]:1"}, {"Origin": url}):
                reply = client.get("/", headers=headers)
                assert reply.status_code == 200
            policy = reply.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
            assert reply.headers["Referrer-Policy"] == "no-referrer"
            assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert site.file.waiting() == site.file.counted_reviews() == []


def test_an_address_stores_its_question_only_if_our_own_page_sent_it(site):
    for headers in (FOLLOWED_LINK, {"Sec-Fetch-Site": "none"}, {}):
        assert "Not found in the documents." in httpx.get(f"{site.url}/?q=Why", headers=headers).text
    httpx.post(f"{site.url}/result", content='{"question": "Why?"}', headers={"Content-Type": "text/plain"})
    assert site.file.waiting() == []
    httpx.get(f"{site.url}/?q=Why", headers={"Sec-Fetch-Site": "same-origin"})
    assert [waiting.question for waiting in site.file.waiting()] == ["Why"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_beyond_loopback_a_key_or_the_flag_is_needed_before_anything_loads(emdr2, tmp_path, monkeypatch, host):
    """The folder has no model, so none of these comes to listen."""
    assert "--no-key" in emdr2("serve", tmp_path, "--host", host, status=2).err
    assert "--no-key" not in emdr2("serve", tmp_path, "--host", host, "--no-key", status=2).err
    monkeypatch.setenv("EMDR2_API_KEY", "secret")
    assert "--no-key" not in emdr2("serve", tmp_path, "--host", host, status=2).err


def test_beyond_loopback_a_server_without_a_key_answers_to_numbers_and_its_own_names():
    access = Access.of("0.0.0.0", ["QA.example"])
    assert all(map(access.answers_to, ["192.0.2.1:80", "qa.example:7860", socket.gethostname(), "localhost"]))
    assert not any(map(access.answers_to, ["elsewhere.example", "qa.example.org", ""]))
