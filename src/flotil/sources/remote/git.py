"""Run git against one remote, with only the settings and credentials that are allowed.

Credentials reach git through its environment, or through private files that last for one command.
"""

import os
import re
import shlex
import shutil
import ssl
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from flotil.errors import InputError
from flotil.sources import programs
from flotil.sources.content import printable
from flotil.sources.programs import summarize_stderr
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.remote.hosts import check_host, require_https
from flotil.sources.remote.retries import (
    AccessRefusedError,
    HostUnavailableError,
    is_unavailable,
    with_retries,
)
from flotil.sources.session import SourceContext, local_path_error
from flotil.spec.addresses import GIT_LOCAL, GIT_SCP, GIT_URL

# These are set when flotil runs in a Git hook, and would point git at the user's repository.
_REPOSITORY_VARIABLES = re.compile(
    "GIT_(DIR|WORK_TREE|INDEX_FILE|(ALTERNATE_)?OBJECT_DIRECTOR(Y|IES)|COMMON_DIR|NAMESPACE|PREFIX"
    "|SHALLOW_FILE|GRAFT_FILE|QUARANTINE_PATH|DEFAULT_HASH|TRACE.*|CURL_VERBOSE)"
)
_SETTINGS = (
    ("core.hooksPath", "/dev/null"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("fetch.unpackLimit", "1"),
    ("http.lowSpeedLimit", "1"),
    ("http.lowSpeedTime", "60"),
)
_SSH_OPTIONS = (
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "PreferredAuthentications=publickey",
    "StrictHostKeyChecking=yes",
    "GlobalKnownHostsFile=/dev/null",
    "UpdateHostKeys=no",
    "ConnectTimeout=30",
)
_KNOWN_ERRORS = {
    "could not read (Username|Password)|Authentication failed|error: 40[13]": (
        "the server refused access",
        "Check the address, and the login in it, in the secretRef or in Git's credential helper.",
    ),
    "Host key verification failed": (
        "the server's SSH key is not a known one",
        "Check the key, and add it to known_hosts.",
    ),
    r"Permission denied \(": (
        "the server refused the SSH key",
        "Check the key. One with a passphrase works only from your ssh-agent.",
    ),
    "error: 30[0-9]": ("the server redirects", "Use the final address, which may end in .git."),
    "certificate verif|SSL certificate|certificate subject": (
        "the server's certificate is not trusted for this host",
        "For a private certificate authority, set http.sslCAInfo, or ca.crt in a secretRef.",
    ),
    "not our ref": ("no such commit", "Check that it was pushed."),
}
_TRACE_TAIL = 1 << 16
_PORTS = {"http": 80, "https": 443, "ssh": 22}
_REFUSED = re.compile("(?i)not found|not appear to be|denied|authentication failures")
_HOST_AWAY = re.compile(
    "(?i)connect|resolve (host|proxy)|timed out|too slow|early EOF|hung up|empty reply"
    "|recv failure|send failure|transfer closed|unexpected eof|non-properly terminated"
    "|not closed cleanly|RPC failed; curl"
)
# It answers a server's challenge as Git does with a login in the URL, and it stores nothing.
_URL_HELPER = (
    '!f() { test "$1" != get || printf "username=%s\\npassword=%s\\n" '
    '"$FLOTIL_GIT_USER" "$FLOTIL_GIT_PASSWORD"; }; f'
)


class GitRemote:
    """One repository, with the credentials for it. `url` and `name` hold no login for HTTP."""

    def __init__(
        self, url: str, folder: Path, credentials: SourceCredentials, context: SourceContext
    ) -> None:
        self.credentials, self.context = credentials, context
        self._given, self._login = url, ""
        self._scheme, self._server = _endpoint(url)
        if self._scheme.startswith("http") and (parts := re.fullmatch(GIT_URL, url)):
            # Even a user name may be a token, so it is kept out of arguments and messages.
            self._login, url = parts[2] or "", f"{self._origin}{parts[4]}"
        self.url, self.name = url, printable(url)
        if not self._server:
            if not context.access.local:
                raise local_path_error(self.name)
            self.url = url if url.startswith("file://") else str((folder / url).absolute())
            return
        check_host(self._origin, context.access, self.name)
        if credentials.authorization:
            require_https(self._origin, self.name)
        own_keys = context.access.local and credentials == SourceCredentials()
        if self._scheme == "ssh" and not (credentials.identity or own_keys):
            raise InputError(
                f"{self.name}: SSH needs a key",
                remedy="Name a Secret with identity and known_hosts in secretRef.",
            )

    @property
    def _origin(self) -> str:
        return f"{self._scheme}://{self._server}"

    @property
    def key(self) -> Hashable:
        """It is equal for the same repository and login. It must stay in memory."""
        return self.url, self._login, self.credentials

    def submodule(self, url: str, source: "GitRemote") -> "GitRemote":
        """Return the remote for a URL in this repository's .gitmodules.

        `source` is the repository that the Bundle names, whose Secret is for its host alone.
        """
        if url.startswith(("./", "../")):
            url = relative_url(self._given if self._server else self.url, url)
        scheme, server = _endpoint(url)
        if self._server and not server:
            raise InputError(
                "a remote repository may not name a local path",
                remedy="Correct its URL in .gitmodules.",
            )
        credentials = source.credentials
        if not _same_host(source._origin, f"{scheme}://{server}"):
            credentials = SourceCredentials(ca=credentials.ca and _with_system_cas(credentials.ca))
        if scheme == "ssh" and not credentials.identity:
            credentials = SourceCredentials()
        return GitRemote(url, Path(), credentials, self.context)

    async def run(
        self,
        *arguments: str,
        cwd: Path | None = None,
        stdin: bytes | IO[bytes] = b"",
        into: IO[bytes] | None = None,
        limit: int = 1 << 26,
        seconds: float = programs.SECONDS,
        trace: int | None = None,
    ) -> programs.ProgramResult:
        home = self.context.workspace.home
        cwd = cwd or home

        async def attempt(*, ask_user: bool) -> programs.ProgramResult:
            with self._environment(ask_user=ask_user) as env:
                env["GIT_CEILING_DIRECTORIES"] = str(cwd.parent)
                if cwd != home:
                    env["GIT_DIR"] = str(cwd)
                if trace is not None:
                    env |= {"GIT_TRACE_CURL": f"/dev/fd/{trace}", "GIT_TRACE_CURL_NO_DATA": "1"}
                return await programs.run(
                    ["git", *arguments],
                    name=self.name,
                    env=env,
                    cwd=cwd,
                    stdin=stdin,
                    into=into,
                    seconds=seconds,
                    pass_fds=() if trace is None else (trace,),
                    max_output=limit,
                )

        done = await attempt(ask_user=False)
        # Git takes a lone name for a token first, and then for a user whose password it must find.
        lone_name = self._login and ":" not in self._login and self.context.access.local
        if lone_name and done.status and "Authentication failed" in done.stderr:
            return await attempt(ask_user=True)
        return done

    async def git(self, *arguments: str, **options: Any) -> bytes:
        """Run a command that must succeed, and return its output."""
        return self.check(await self.run(*arguments, **options))

    async def ask(self, *arguments: str, **options: Any) -> bytes:
        """Like `git`, for a command that contacts the host. It is retried while that is away."""

        async def attempt() -> bytes:
            with programs.in_memory(b"") as trace:
                try:
                    return await self.git(*arguments, trace=trace, **options)
                except programs.ProgramTimeoutError as error:
                    raise HostUnavailableError(error.message) from None
                except HostUnavailableError as error:
                    error.retry_after = _retry_after(trace)
                    raise

        return await with_retries(attempt)

    def check(self, done: programs.ProgramResult) -> bytes:
        """Return the output, or raise an error that gives the cause and holds no credential."""
        if not done.status:
            return done.stdout
        for pattern, (problem, remedy) in _KNOWN_ERRORS.items():
            if re.search(pattern, done.stderr):
                kind = AccessRefusedError if "refused" in problem else InputError
                raise kind(f"{self.name}: {problem}", remedy=remedy)
        # A server may echo a login, and a URL that the user's settings rewrote may hold one.
        words = re.sub(r"://[^/\s]*@", "://", re.sub("(?m)^remote:.*", "", done.stderr))
        secrets = {*self.credentials.secrets, *map(unquote, filter(None, self._login.split(":")))}
        message = f"{self.name}: git failed: {summarize_stderr(words, secrets)}"
        if self._server and _is_away(words):
            raise HostUnavailableError(message)
        raise (AccessRefusedError if _REFUSED.search(words) else InputError)(message)

    @contextmanager
    def _environment(self, *, ask_user: bool) -> Iterator[dict[str, str]]:
        access, login = self.context.access, self.credentials
        env = self.context.environment(GIT_TERMINAL_PROMPT="0", LC_ALL="C")
        env = {key: value for key, value in env.items() if not _REPOSITORY_VARIABLES.fullmatch(key)}
        settings: list[tuple[str, str]] = [*_SETTINGS]
        if not access.local:
            env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": self._scheme}
        if self._login and not login.authorization:
            user, _, password = self._login.partition(":")
            user, password = (unquote(x, errors="surrogateescape") for x in (user, password))
            # These settings hold for one host, so a redirect to another gets no login.
            section = f"credential.{self._origin}"
            if ask_user:
                settings.append((f"{section}.username", user))
            else:
                env |= {"FLOTIL_GIT_USER": user, "FLOTIL_GIT_PASSWORD": password}
                settings += [(f"{section}.helper", helper) for helper in ("", _URL_HELPER)]
        here = f"http.{self.url}" if self._scheme.startswith("http") else "http"
        if login.authorization:
            env["GIT_ASKPASS"] = ""
            settings += [
                ("credential.helper", ""),
                (f"{here}.extraHeader", ""),
                (f"{here}.extraHeader", f"Authorization: {login.authorization}"),
            ]
        if login.authorization or login.certificate or access.hosts is not None or not access.local:
            # On a redirect, git would send the same header to a host that nobody has checked.
            # A URL that git cannot normalize matches no section, not even its own.
            settings += [(f"{each}.followRedirects", "false") for each in ("http", here)]
        count = env.get("GIT_CONFIG_COUNT", "")
        first = int(count) if count.isdecimal() else 0
        for index, (key, value) in enumerate(settings, first):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        env["GIT_CONFIG_COUNT"] = str(first + len(settings))
        if not (login.ca or login.certificate or login.identity):
            yield env
            return
        private = self.context.workspace.scratch()
        try:
            yield env | _key_files(login, private)
        finally:
            shutil.rmtree(private, ignore_errors=True)


def _endpoint(url: str) -> tuple[str, str]:
    """Return the scheme, and the host with its port. A local repository has no host."""
    if parts := re.fullmatch(GIT_URL, url):
        return parts[1], parts[3]
    if parts := re.fullmatch(GIT_SCP, url):
        return "ssh", parts[2]
    if re.fullmatch(GIT_LOCAL, url):
        return "file", ""
    raise InputError("its URL is not an HTTP, HTTPS, SSH or local Git address")


def relative_url(base: str, relative: str) -> str:
    """Resolve a submodule's URL as Git does, except that it cannot climb over the host's name."""
    start = re.match(r"\w+://[^/]*/|/|(?:[^/\[]*\[[^\]]*\])?[^:]*:/?", base)
    assert start
    folders = [folder for folder in base[start.end() :].split("/") if folder not in ("", ".")]
    while step := re.match(r"(\.\.?)/", relative):
        relative = relative[step.end() :]
        if step[1] == ".":
            continue
        if not folders:
            raise InputError("its relative URL leaves the host", remedy="Correct .gitmodules.")
        folders = [*folders, ".."] if folders[-1] == ".." else folders[:-1]
    return start[0] + "/".join([*folders, relative]).removesuffix("/")


def _same_host(given_for: str, other: str) -> bool:
    """The port must match too, except that a forge serves both SSH and HTTPS on the usual ones."""
    try:
        first, second = urlsplit(given_for), urlsplit(other)
        ports = [each.port or _PORTS.get(each.scheme) for each in (first, second)]
    except ValueError:
        return False
    if not first.hostname or first.hostname != second.hostname:
        return False
    if {first.scheme, second.scheme} == {"ssh", "https"}:
        return second.scheme == "ssh" or ports[1] == _PORTS["https"]  # known_hosts checks SSH's.
    return first.scheme == second.scheme and ports[0] == ports[1]


def _with_system_cas(ca: str) -> str:
    """Git's setting replaces the system's CAs, which another host is likely to need."""
    file = ssl.get_default_verify_paths().cafile
    return f"{ca}\n{Path(file).read_text('utf-8', 'replace')}" if file else ca


def _is_away(stderr: str) -> bool:
    # A repository's name, such as kafka-connect, must not be taken for a symptom.
    words = re.sub(r"'[^'\n]*'", "", stderr)
    if status := re.search(r"(?:returned error:|HTTP|response) ([45][0-9]{2})\b", words):
        return is_unavailable(int(status[1]))
    return not _REFUSED.search(words) and _HOST_AWAY.search(words) is not None


def _retry_after(trace: int) -> float:
    """Read Retry-After from git's trace of headers, which is the only place that shows it."""
    tail = os.pread(trace, _TRACE_TAIL, max(os.fstat(trace).st_size - _TRACE_TAIL, 0))
    if not (found := re.findall(rb"(?i)<= Recv header: retry-after:(.*)", tail)):
        return 0
    from flotil.util.http import retry_after

    return retry_after({"Retry-After": found[-1].decode("latin-1")})


def _key_files(login: SourceCredentials, folder: Path) -> dict[str, str]:
    """Write the keys to files on disk, because ssh closes the descriptors that it inherits."""

    def file(name: str, text: str) -> str:
        (folder / name).touch(0o600)
        # ssh rejects a key that has CRLF line endings, or no final newline.
        (folder / name).write_text("\n".join([*text.strip().splitlines(), ""]), "utf-8")
        return str(folder / name)

    env = {}
    if login.ca:
        env["GIT_SSL_CAINFO"] = file("ca.crt", login.ca)
    if login.certificate:
        env["GIT_SSL_CERT"] = file("tls.crt", login.certificate)
        env["GIT_SSL_KEY"] = file("tls.key", login.key)
    if login.identity:
        hosts = f'UserKnownHostsFile="{file("known_hosts", login.known_hosts)}"'
        ssh = ["ssh", "-F", "/dev/null", "-i", file("identity", login.identity)]
        env["GIT_SSH_COMMAND"] = shlex.join([*ssh, *(f"-o{o}" for o in (*_SSH_OPTIONS, hosts))])
        env["GIT_SSH_VARIANT"] = "ssh"
    return env
