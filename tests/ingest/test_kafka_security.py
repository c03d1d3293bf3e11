"""TLS and SASL on a real broker that has a listener for each."""

import logging
import subprocess
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ScramMechanism, UserScramCredentialUpsertion

from fabricscope.ingest.kafka.base import Partition
from fabricscope.ingest.kafka.broker import LocalBroker
from fabricscope.ingest.kafka.connect import KafkaSettings, connect
from fabricscope.model.errors import FabricscopeError
from tests.environment import free_port, require
from tests.waiting import eventually

PASSWORD = "c0rrect-h0rse"
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASLTLS": "SASL_SSL", "SASL": "SASL_PLAINTEXT"}
SCRAM = {"SCRAM-SHA-256": ScramMechanism.SCRAM_SHA_256, "SCRAM-SHA-512": ScramMechanism.SCRAM_SHA_512}


def certificate(folder, name, *options):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1"
    files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run([*command.split(), *files, *options], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The folder of certificates, and the port of each listener."""
    require("java", "mvn", "openssl")
    folder = tmp_path_factory.mktemp("secured")
    certificate(folder, "broker", "-nodes")
    certificate(folder, "client", "-passout", f"pass:{PASSWORD}")
    (folder / "broker.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.crt").read_text())
    (folder / "password").write_text(f"{PASSWORD}\n")
    (folder / "wrong").write_text(f"{PASSWORD}-staple\n")
    protocols = {"CLIENT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **LISTENERS}
    ports = {name: free_port() for name in protocols}
    module = "org.apache.kafka.common.security"
    properties = {
        "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "controller.quorum.voters": f"1@127.0.0.1:{ports['CONTROLLER']}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(folder / "broker.pem"),
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.mutual.ssl.truststore.type": "PEM",
        "listener.name.mutual.ssl.truststore.location": str(folder / "client.crt"),
        "sasl.enabled.mechanisms": ",".join(["PLAIN", *SCRAM]),
    }
    for listener in ("listener.name.sasl", "listener.name.sasltls"):
        properties[f"{listener}.plain.sasl.jaas.config"] = (
            f'{module}.plain.PlainLoginModule required user_me="{PASSWORD}";'
        )
        for name in SCRAM:
            properties[f"{listener}.{name.lower()}.sasl.jaas.config"] = f"{module}.scram.ScramLoginModule required;"
    with LocalBroker(ports["CLIENT"], folder / "kafka", properties) as broker:
        with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
            for mechanism in SCRAM.values():
                admin.alter_user_scram_credentials([UserScramCredentialUpsertion("me", mechanism, PASSWORD)])
            eventually(lambda: len(admin.describe_user_scram_credentials(["me"])["me"]["credential_infos"]) == 2)
        yield folder, ports


TRUST = {"ca_file": "broker.crt"}
IDENTITY = {**TRUST, "cert_file": "client.crt", "key_file": "client.key", "key_password": {"file": "password"}}


def login(mechanism="SCRAM-SHA-512", file="password"):
    return {"mechanism": mechanism, "username": "me", "password": {"file": file}}


@pytest.mark.parametrize(
    ("listener", "settings"),
    [
        ("TLS", {"tls": TRUST}),
        ("MUTUAL", {"tls": IDENTITY}),
        ("SASL", {"sasl": login("SCRAM-SHA-256")}),
        ("SASLTLS", {"tls": TRUST, "sasl": login("PLAIN")}),
        ("SASLTLS", {"tls": TRUST, "sasl": login()}),
    ],
    ids=["tls", "mutual tls", "scram", "plain over tls", "scram over tls"],
)
def test_large_messages_make_the_round_trip(secured, kafka_settings, monkeypatch, caplog, listener, settings):
    folder, ports = secured
    monkeypatch.chdir(folder)
    caplog.set_level(logging.DEBUG)
    partition = Partition(topic := kafka_settings.topic_prefix, 0)
    sent, received = [bytes([number]) * 800_000 for number in range(8)], []
    with closing(connect(f"127.0.0.1:{ports[listener]}", KafkaSettings(**settings))) as transport:
        transport.ensure_topics({topic: 1})
        with closing(transport.producer()) as producer, closing(transport.consumer([topic], topic, "m")) as consumer:
            for value in sent:
                producer.send(partition, value)
            producer.flush()
            eventually(lambda: consumer.assignment()[1])
            consumer.seek(partition, 0)
            eventually(lambda: received.extend(consumer.poll(0.1).get(partition, ())) or len(received) == len(sent))
    assert [message.value for message in received] == sent
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("address", "settings", "message"),
    [
        ("127.0.0.1:{TLS}", {"tls": {}}, "certificate verify failed"),
        ("localhost:{TLS}", {"tls": TRUST}, "for this host name"),
        ("127.0.0.1:{TLS}", {}, "kafka.tls"),
        ("127.0.0.1:{MUTUAL}", {"tls": TRUST}, "kafka.tls"),
        ("127.0.0.1:{MUTUAL}", {"tls": {**IDENTITY, "key_password": {"file": "wrong"}}}, "key_password"),
        ("127.0.0.1:{SASL}", {}, "kafka.sasl"),
        ("127.0.0.1:{SASL}", {"sasl": login(file="wrong")}, "the user and password in kafka.sasl"),
        ("127.0.0.1:{SASL}", {"sasl": login("PLAIN", "wrong")}, "the user and password in kafka.sasl"),
    ],
    ids=["untrusted", "other name", "no tls", "no certificate", "key password", "no login", "scram", "plain"],
)
def test_a_refusal_names_its_cause_and_no_secret(secured, monkeypatch, address, settings, message):
    folder, ports = secured
    monkeypatch.chdir(folder)
    # A busy broker may not get through one handshake in a second.
    for wait_s in (1, 5, 25):
        with pytest.raises(FabricscopeError) as error:
            connect(address.format(**ports), KafkaSettings(**settings), wait_s)
        if "no Kafka broker answered" not in str(error.value):
            break
    assert message in str(error.value)
    assert PASSWORD not in str(error.value)
