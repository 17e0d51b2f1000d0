"""What each kind of destination is sent, and what is refused. GitHub and GitLab are mocks."""

import asyncio
import hashlib
import hmac

import pytest

from flotil.errors import InputError
from flotil.notify import messages
from flotil.notify.destination import destination_from, send
from flotil.notify.errors import DeliveryError, RejectedError
from flotil.notify.repositories import commits_in, parse_repository
from flotil.notify.subscriptions import Subscription
from flotil.sources.model import SourceAccess, SourceRevision
from flotil.spec import spec_from_mapping
from flotil.spec.notify_status import BundleNews, CommitStatus
from tests.notify.sinks import PRIVATE, running_sink, to

SHA = "ab" * 20
MESSAGE = messages.compose(
    [
        BundleNews(bundle="web", event="success"),
        BundleNews(bundle="shop", event="failure", cause="paris:\nJob \x1b[1mfailed"),
    ],
    id="1",
    kind="Project",
    namespace="team",
    name="platform",
    commit=SHA,
    link="https://flotil.example.test/#/projects/team/platform",
)


def destination(*hosts, provider=None, **data):
    encoded = {key: value.encode() for key, value in data.items()}
    access = SourceAccess(local=False, hosts=hosts)
    return destination_from(encoded, "chat", Subscription("chat", provider), access)


async def test_a_cloud_event_is_signed_if_there_is_a_key(sink):
    await send(destination(sink.host, url=f"{sink.url}\n", key="signing\n"), MESSAGE)
    await send(destination(sink.host, url=sink.url, bearerToken="token"), MESSAGE)
    signed, plain = sink.taken
    wanted = hmac.new(b"signing", signed.body, hashlib.sha256).hexdigest()
    assert (signed.path, signed.headers["X-Signature"]) == (PRIVATE, f"sha256={wanted}")
    assert signed.headers["Content-Type"].startswith("application/cloudevents+json")
    assert ("X-Signature" in plain.headers, plain.headers["Authorization"]) == (
        False,
        "Bearer token",
    )
    event = signed.json
    assert [event[key] for key in ("specversion", "id", "type", "source")] == [
        *("1.0", "1", "dev.flotil.failure", "/flotil/projects/team/platform")
    ]
    assert event["data"]["title"] == "Project team/platform failed (commit abababa)"
    assert event["data"]["text"].splitlines() == [
        *(r"shop failed: paris: Job \x1b[1mfailed", "web is rolled out", MESSAGE.link)
    ]


@pytest.mark.parametrize(
    ("status", "kind", "retryable"),
    [(503, DeliveryError, True), (404, DeliveryError, False), (422, RejectedError, False)],
)
async def test_a_failure_quotes_neither_the_url_nor_the_reply(sink, status, kind, retryable):
    sink.answer, sink.reply = status, {"text": PRIVATE}
    with pytest.raises(kind) as caught:
        await send(destination(sink.host, url=sink.url), MESSAGE)
    assert caught.value.message == f"chat: the server answered with HTTP status {status}"
    assert caught.value.retryable == retryable


async def test_a_redirect_is_not_followed(sink):
    async with running_sink() as other:
        sink.answer, sink.reply = 307, {"headers": {"Location": other.url}}
        with pytest.raises(DeliveryError, match="307"):
            await send(destination(sink.host, other.host, url=sink.url), MESSAGE)
        assert not other.attempts


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({}, "has no url"),
        ({"url": "hidden.test/path"}, "not a URL"),
        ({"url": "https://ok.test/a\nhttps://hidden.test/b"}, "not one line"),
        ({"url": "https://hidden.test/"}, "not allowed"),
        ({"url": "https://ok.test@hidden.test/"}, "not allowed"),
        ({"url": "https://ok.test:hidden/"}, "not a valid URL"),
        ({"url": "http://user:hidden@ok.test/"}, "plain http"),
        ({"url": "https://ok.test/", "key": "\n"}, "key is empty"),
        ({"url": "https://ok.test/", "keys": "hidden"}, "Did you mean key"),
        ({"url": "slack://hidden", "key": "hidden"}, "the key key has no use"),
        *(({"url": f"{each}://hidden"}, "acts on the machine") for each in ("SysLog", "dbus")),
        ({"url": "slack://a/b/c?Template=%2Fhidden"}, "this machine's files"),
        ({"url": "mailto://a:b@ok.test?to=c&pgpprv=hidden"}, "this machine's files"),
        ({"url": "https://ok.test", "provider": "gitea"}, "has no token"),
        ({"url": "https://github.com", "provider": "github", "token": "hidden"}, "not allowed"),
        ({"url": "https://hidden@ok.test", "provider": "gitea", "token": "t"}, "with no login"),
    ],
)
def test_a_secret_that_cannot_be_honoured_is_refused_without_its_values(data, problem):
    with pytest.raises(InputError) as caught:
        destination("ok.test", "github.com", **data)
    said = f"{caught.value.message} {caught.value.remedy}"
    assert problem in said
    assert "hidden" not in said


@pytest.mark.parametrize(
    ("notify", "problem"),
    [
        ([to(), to()], "listed twice"),
        ([to("a", "failure", commitStatus={"provider": "gitea"})], "cannot be set with"),
        ([{"url": "https://example.test"}], "url"),
    ],
)
def test_a_bad_entry_is_refused(notify, problem):
    with pytest.raises(InputError, match=problem):
        spec_from_mapping({"notify": notify})


@pytest.mark.parametrize(
    ("provider", "path", "states", "label"),
    [
        ("github", "v3/repos/team/app", "pending success failure error", "context"),
        ("gitlab", "v4/projects/team%2Fapp", "running success failed canceled", "name"),
        ("gitea", "v1/repos/team/app", "pending success failure warning", "context"),
    ],
)
async def test_a_commit_status_is_in_the_providers_terms(sink, provider, path, states, label):
    server = destination(sink.host, provider=provider, url=f"http://{sink.host}/", token="token")
    for state in ("pending", "success", "failure", "superseded"):
        await send(server, status_of(f"http://{sink.host}/team/app", state))
    await send(server, status_of("https://other.test/team/app"))
    assert [each.json["state"] for each in sink.taken] == states.split()
    first = sink.taken[0]
    assert (first.path, first.json[label]) == (f"/api/{path}/statuses/{SHA}", "flotil/bundle/shop")
    assert (first.headers["Authorization"], len(first.json["description"])) == ("Bearer token", 140)


def status_of(repository, state="pending"):
    named = {"context": "flotil/bundle/shop", "description": "x" * 300}
    return CommitStatus(repository=repository, commit=SHA, state=state, **named)


async def test_gitlab_has_a_state_already(sink):
    server = destination(sink.host, provider="gitlab", url=f"http://{sink.host}", token="token")
    sink.answer, sink.reply = 400, {"text": '{"message":"Cannot transition status via :run"}'}
    await send(server, status_of(f"http://{sink.host}/group/subgroup/app"))
    sink.reply = {}
    with pytest.raises(RejectedError):
        await send(server, status_of(f"http://{sink.host}/group/subgroup/app"))


@pytest.mark.parametrize(
    ("server", "repository", "path"),
    [
        ("https://git.test", "https://user:pass@GIT.test:443/a/b.git/", "a/b"),
        ("https://git.test", "git@git.test:a/b.git", "a/b"),
        ("https://git.test", "ssh://git@ssh.git.test:443/a/b", "a/b"),
        ("https://git.test/gitea", "https://git.test/gitea/a/b", "a/b"),
        ("https://git.test/gitea", "https://git.test/a/b", ""),
        ("https://git.test", "https://git.test:3000/a/b", ""),
        ("https://git.test", "git@notgit.test:a/b", ""),
        ("https://git.test", "https://git.test/%2e%2e/admin", ""),
        ("https://git.test", "./folder", ""),
    ],
)
def test_a_repository_is_found_on_its_server(server, repository, path):
    found = destination("git.test", provider="gitea", url=server, token="token")
    assert found.path_of(parse_repository(repository)) == path


def test_only_git_sources_have_commits():
    sources = [
        SourceRevision("git@git.test:a/b.git (branch main)", SHA),
        SourceRevision("https://files.test/all.yaml", f"sha256:{SHA}"),
    ]
    assert [each.link for each in commits_in(sources)] == [f"https://git.test/a/b/commit/{SHA}"]


@pytest.mark.long
async def test_apprise_reaches_only_allowed_hosts_even_by_a_redirect(sink):
    url = f"json://{sink.host}{PRIVATE}"
    await send(destination(sink.host, url=url), MESSAGE)
    [told] = (each.json for each in sink.taken)
    assert (told["title"], told["type"]) == (messages.title_of(MESSAGE), "failure")
    assert MESSAGE.link in told["message"]
    async with running_sink() as other:
        sink.answer, sink.reply = 307, {"headers": {"Location": other.url}}
        with pytest.raises(InputError, match="not allowed"):
            await send(destination(sink.host, url=url), MESSAGE)
        assert (len(sink.attempts), other.attempts) == (2, [])


@pytest.mark.long
async def test_apprise_reads_no_file_and_refuses_what_it_does_not_know(sink, tmp_path, monkeypatch):
    (tmp_path / "local.json").write_text('{"text": "private"}')
    monkeypatch.chdir(tmp_path)
    url = f"workflow://{sink.host}/id/signature?template=local.json"
    with pytest.raises(InputError, match="this machine's files"):
        await send(destination(sink.host, url=url), MESSAGE)
    assert not sink.attempts
    with pytest.raises(InputError, match="not one that Apprise knows"):
        await destination(url="nonesuch://token").check()


@pytest.mark.long
async def test_mail_goes_through_apprise():
    lines = []

    async def converse(reader, writer):
        writer.write(b"220 test\r\n")
        while line := await reader.readline():
            if line.lower() == b"data\r\n":
                writer.write(b"354 go on\r\n")
                lines.append((await reader.readuntil(b"\r\n.\r\n")).decode())
            writer.write(b"221 bye\r\n" if line.lower() == b"quit\r\n" else b"250 ok\r\n")
        writer.close()

    async with await asyncio.start_server(converse, "127.0.0.1", 0) as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        url = f"mailto://{host}?smtp=127.0.0.1&from=flotil@example.test&to=team@example.test"
        await send(destination(host, url=url), MESSAGE)
    [mail] = lines
    assert "To: team@example.test" in mail
