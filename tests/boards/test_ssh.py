"""`bench --host` against a real sshd, which these tests start on loopback."""

import getpass
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgejscc.bench.report import BenchReport
from edgejscc.bundle.pack import pack_component

PROGRAM = Path(sys.executable).with_name("edgejscc")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def board(tool, edge_bundle, tmp_path_factory):
    unpacked, home = tool("host/usr"), tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        keygen = [unpacked / "bin/ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / key]
        subprocess.run(keygen, check=True)
    (home / "tmp").mkdir()
    port = find_free_port()
    (home / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {home}/user.pub\nAuthenticationMethods publickey\n"
        f"SetEnv TMPDIR={home}/tmp\n"
    )
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "config").write_text(
        f"Host closed\nPort {find_free_port()}\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nBatchMode yes\n"
        f"IdentityFile {home}/user\nIdentitiesOnly yes\nUserKnownHostsFile {home}/known\n"
    )
    libraries = ":".join(map(str, unpacked.glob("lib/*-linux-gnu")))
    start = [unpacked / "sbin/sshd", "-Def", home / "sshd"]
    environment = {"LD_LIBRARY_PATH": libraries}
    with (
        subprocess.Popen(start, env=environment, stderr=subprocess.PIPE, text=True) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PATH", str(unpacked / "bin"), prepend=os.pathsep)
        try:
            assert "listening" in server.stderr.readline()
            onboard = pack_component(edge_bundle, "onboard", home / "it's $HOME.pack").path
            arguments = ("bench", onboard, "--ssh-config", home / "config")
            yield SimpleNamespace(home=home, bench=arguments, host=f"{getpass.getuser()}@board")
        finally:
            server.terminate()


def test_remote_bench_returns_results_and_cleans_up(board, cli, tmp_path):
    program = tmp_path / "a b'; $(echo c) `echo d` \"e"
    program.symlink_to(PROGRAM)
    options = ("--backend", "onnxruntime", "--size", "16x24", "--runs", 3, "--threads", 1)
    remote_options = ("--host", board.host, "--remote-program", program)
    code, _, err = cli(*board.bench, *remote_options, *options, "--json", tmp_path / "a.json")
    assert code == 0, err
    report = BenchReport.read(tmp_path / "a.json")
    (row,) = report.rows
    assert (row.kind, row.part, row.size, row.runs) == ("measured", "encoder", "16x24", 3)
    assert report.machines and not list((board.home / "tmp").iterdir())


def test_remote_errors_are_reported(board, cli):
    remote_options = (*board.bench, "--host", board.host, "--remote-program")
    code, _, err = cli(*remote_options, PROGRAM, "--precision", "int8")
    assert code == 2 and f"On {board.host}: The bundle has no onnx int8" in err
    code, _, err = cli(*remote_options, f"touch {board.home}/tmp/ran")
    assert code == 2 and "--remote-program" in err
    assert not list((board.home / "tmp").iterdir())


@pytest.mark.parametrize(
    ("host", "reason"), [("closed", "Connection refused"), ("stranger@board", "Permission denied")]
)
def test_unreachable_host_error_includes_ssh_reason(host, reason, board, cli):
    code, _, err = cli(*board.bench, "--host", host)
    assert code == 1 and f"Error: Cannot reach {host}" in err and reason in err.splitlines()[-1]


@pytest.mark.parametrize("host", ["-v", "board;true", "$(true)@board", "a b", "board\n", ""])
def test_invalid_host_is_rejected(host, board, cli):
    code, _, err = cli(*board.bench, f"--host={host}")
    assert code == 2 and "is not a host" in err
