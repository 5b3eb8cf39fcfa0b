"""Makes users, certificates and network clients for a daemon of tests/rig.py."""

import json
import socket
import ssl
import threading
from base64 import b64encode
from pathlib import Path

from scramp import ScramMechanism

from tests.rig import PATIENCE_S, Peer

MIB = 1 << 20
PASSWORD = "correct horse"
EVERYONE = {"Publish": ["#"], "Subscribe": ["#"], "Subscribers": ["s"], "Monitor": True}
AUTH = {"command": "AUTH", "user": "ann", "password": PASSWORD}


def hashed(password=PASSWORD, iterations=4096):
    *parts, _ = ScramMechanism("SCRAM-SHA-256").make_auth_info(password, iterations)
    return "SCRAM-SHA-256${}:{}${}:{}".format(iterations, *(b64encode(part).decode() for part in parts))


def user(name, **rights):
    return {"Name": name, "PasswordHash": hashed(), **rights}


def port_of(daemon, key="Tcp"):
    return int(daemon.settings[key]["Listen"].rpartition(":")[2])


def dial(port, context=None, source="127.0.0.1"):
    sock = socket.create_connection(("127.0.0.1", port), PATIENCE_S, (source, 0))
    return context.wrap_socket(sock, server_hostname="127.0.0.1") if context else sock


def logged_in(peer: Peer, name, password=PASSWORD):
    peer.ok(command="AUTH", user=name, password=password)
    return peer


def lines(*frames):
    return b"".join(json.dumps(frame).encode() + b"\n" for frame in frames)


def publishing(payload, **fields):
    return {"topic": "t", "messages": [{"Payload": payload}], **fields}


def code(reply):
    return "ok" if reply["ok"] else reply["error"]["code"]


def memory_bytes(daemon):
    return daemon.ask(command="STATS")["memory_bytes"]


def all_at_once(daemon, peers, data):
    """Every peer sends the bytes. Returns their replies, and how far the daemon's memory rose meanwhile."""
    replies = []

    def exchange(peer):
        peer.sock.sendall(data)
        replies.append(peer.read())

    before_bytes, most_bytes = memory_bytes(daemon), 0
    threads = [threading.Thread(target=exchange, args=(peer,)) for peer in peers]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        most_bytes = max(most_bytes, memory_bytes(daemon))
    return replies, most_bytes - before_bytes


class Authority:
    """Acts as a CA, with a certificate for the daemon and one for a client."""

    def __init__(self, folder: Path):
        import trustme

        ca = trustme.CA()
        server, client = ca.issue_cert("127.0.0.1", "localhost"), ca.issue_cert("client.test")
        self.ca, self.cert, self.key, self.client = (
            str(folder / f"{name}.pem") for name in ("ca", "cert", "key", "client")
        )
        ca.cert_pem.write_to_path(self.ca)
        server.cert_chain_pems[0].write_to_path(self.cert)
        server.private_key_pem.write_to_path(self.key)
        client.private_key_and_cert_chain_pem.write_to_path(self.client)
        self.tls = {"Cert": self.cert, "Key": self.key}

    def context(self, cert=None):
        context = ssl.create_default_context(cafile=self.ca)
        if cert:
            context.load_cert_chain(cert)
        return context


class Certificates:
    """Signs client certificates with any common names, which trustme cannot."""

    def __init__(self, folder, authority):
        import trustme

        self._ca, self._folder, self._authority = trustme.CA(), folder, authority
        self._ca.cert_pem.write_to_path(folder / "clients.pem")
        self.tls = {**authority.tls, "ClientCa": str(folder / "clients.pem"), "UserFromCert": True}

    def context(self, *names):
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        leaf = self._ca.issue_cert("client.test")
        model = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes())
        parts = [(x509.NameOID.ORGANIZATION_NAME, "test"), *((x509.NameOID.COMMON_NAME, n) for n in names)]
        signed = x509.CertificateBuilder(
            model.issuer,
            x509.Name([x509.NameAttribute(*part) for part in parts]),
            *(model.public_key(), model.serial_number),
            *(
                model.not_valid_before_utc.replace(tzinfo=None),
                model.not_valid_after_utc.replace(tzinfo=None),
            ),
            list(model.extensions),
        ).sign(serialization.load_pem_private_key(self._ca.private_key_pem.bytes(), None), hashes.SHA256())
        path = self._folder / "client.pem"
        path.write_bytes(leaf.private_key_pem.bytes() + signed.public_bytes(serialization.Encoding.PEM))
        return self._authority.context(path)
