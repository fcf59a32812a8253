"""Runs `bench` on another machine, through one call of the system's `ssh`."""

from __future__ import annotations

import logging
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgejscc.bench.report import MAX_REPORT_BYTES, BenchReport
from edgejscc.errors import EdgeJsccError, InputError

logger = logging.getLogger(__name__)
CONNECT_TIMEOUT_SECONDS = 10
_SSH_ERROR_STATUS = 255
_NOT_EXECUTABLE_STATUSES = (126, 127)
# ssh passes the host name to a shell if its configuration has a ProxyCommand.
_HOST_PATTERN = re.compile(r"[A-Za-z0-9_\[][A-Za-z0-9_.@:/\[\]%-]{0,300}")
_RESULTS_DELIMITER = "edgejscc-results"
# One line, so that any login shell accepts it. Its arguments are the program and its options.
_SCRIPT = (
    'PATH="$PATH:/opt/edgejscc/venv/bin:$HOME/.local/bin"; program=$1; shift; '
    "directory=$(mktemp -d) || exit 1; "
    "trap 'rm -rf \"$directory\"' EXIT; trap 'exit 1' HUP INT TERM PIPE; "
    'cat >"$directory/pack" && "$program" bench "$directory/pack" --json "$directory/json" '
    '"$@" >/dev/null '
    f'&& echo {_RESULTS_DELIMITER} && cat "$directory/json"'
)


@dataclass(frozen=True)
class RemoteHost:
    """An SSH destination. `program` is its `edgejscc` command, and `config` is for `ssh -F`."""

    address: str
    program: str = "edgejscc"
    config: Path | None = None

    def __post_init__(self) -> None:
        if not _HOST_PATTERN.fullmatch(self.address):
            raise InputError(
                f"{self.address!r} is not a host. Write USER@BOARD or ssh://USER@BOARD:PORT."
            )
        if not shutil.which("ssh"):
            raise InputError("`host` needs the ssh program. Install an OpenSSH client.")

    def _build_command(self, options: Sequence[str]) -> list[str]:
        settings = [f"-oConnectTimeout={CONNECT_TIMEOUT_SECONDS}", "-oServerAliveInterval=15"]
        if self.config:
            settings += ["-F", str(self.config)]
        script = shlex.join(["sh", "-c", _SCRIPT, "sh", self.program, *options])
        return ["ssh", "-T", *settings, "--", self.address, script]

    def bench(self, pack: Path, options: Sequence[str]) -> BenchReport:
        """Copy `pack` to a temporary directory on the host, and run `bench` with `options`."""
        stderr_lines: deque[str] = deque(maxlen=3)
        with pack.open("rb") as stdin, tempfile.TemporaryFile() as stdout:
            command = self._build_command(options)
            with subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE
            ) as ssh:
                for line in ssh.stderr or ():
                    stderr_lines.append(line.decode(errors="replace").strip())
                    logger.info("%s: %s", self.address, stderr_lines[-1])
            if ssh.returncode:
                raise self._make_error(ssh.returncode, list(filter(None, stderr_lines)))
            stdout.seek(0)
            # A login script may print before the results.
            results = stdout.read(2 * MAX_REPORT_BYTES).partition(
                f"{_RESULTS_DELIMITER}\n".encode()
            )[2]
        return BenchReport.parse(results, f"The response of {self.address}")

    def _make_error(self, status: int, stderr_lines: list[str]) -> EdgeJsccError:
        if status in _NOT_EXECUTABLE_STATUSES:
            return InputError(
                f"{self.address} cannot run {self.program!r}. Install edgejscc on it "
                "(docs/deploy.md), or set `remote_program`."
            )
        # Each line from ssh can matter. From edgejscc, only the last line is the error.
        lines = stderr_lines if status == _SSH_ERROR_STATUS else stderr_lines[-1:]
        reason = " ".join(lines).removeprefix("Error: ") or f"exit status {status}"
        reason = "".join(filter(str.isprintable, reason))
        if status == _SSH_ERROR_STATUS:
            return EdgeJsccError(f"Cannot reach {self.address}: {reason}")
        error_class = InputError if status == InputError.exit_code else EdgeJsccError
        return error_class(f"On {self.address}: {reason}")
