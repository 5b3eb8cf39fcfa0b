import os
import pty
import subprocess

import pytest
from scramp import ScramClient, ScramMechanism

from ppmq.config.users import Verifier
from tests.rig import PPMQ


def passwd(stdin):
    return subprocess.run([*PPMQ, "passwd"], input=stdin, capture_output=True)


def scram_accepts(line, password):
    """Raise unless a whole SCRAM exchange succeeds against this hash."""
    v = Verifier.parse(line.decode())
    server = ScramMechanism().make_server(lambda _: (v.salt, v.stored_key, v.server_key, v.iterations))
    client = ScramClient(["SCRAM-SHA-256"], "ann", password)
    server.set_client_first(client.get_client_first())
    client.set_server_first(server.get_server_first())
    server.set_client_final(client.get_client_final())
    client.set_server_final(server.get_server_final())
    return True


def test_the_hash_is_a_salted_scram_verifier_of_the_first_line():
    first, second = passwd(b" two words \nmore").stdout, passwd(b" two words ").stdout
    assert first.startswith(b"SCRAM-SHA-256$600000:")
    assert first != second
    assert scram_accepts(first, " two words ")


@pytest.mark.parametrize(
    ("stdin", "cause"),
    [(b"\n", b"empty"), (b"caf\xe9\n", b"not UTF-8"), (b"a\tb", b"control"), (b"x" * 1025, b"longer than")],
    ids=["empty", "latin-1", "tab", "long"],
)
def test_an_unusable_password_is_refused(stdin, cause):
    result = passwd(stdin)
    assert (result.returncode, result.stdout) == (2, b"")
    assert cause in result.stderr


def test_a_terminal_is_asked_twice_without_echo():
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*PPMQ, "passwd"], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, start_new_session=True
    )
    shown = b""
    for number, typed in enumerate([b"hunter2", b"typo", b"hunter2", b"hunter2"], 1):
        while shown.count(b"Password:") + shown.count(b"confirmation:") < number:
            shown += os.read(ours, 1000)
        os.write(ours, typed + b"\n")
    line, _ = process.communicate()
    os.close(ours)
    os.close(theirs)
    assert b"hunter2" not in shown
    assert scram_accepts(line, "hunter2")
