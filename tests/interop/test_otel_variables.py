"""The OTEL_* variables, against collectors on gRPC and HTTP that may require mutual TLS."""

import gzip
import json
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from harness import stop_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

PREFIX = "OTEL_EXPORTER_OTLP_"
PROTOCOLS = ["http/protobuf", "grpc"]


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.span_names = []
        self.port = None

    def Export(self, request, _context=None):
        for resource in request.resource_spans:
            self.span_names += [span.name for scope in resource.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def take_attempt_count(self):
        """Returns the number of attempt spans received since the previous call."""
        span_names, self.span_names = self.span_names, []
        return span_names.count("process echo")


@contextmanager
def serve_http(collector, tls_directory):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path != "/v1/traces":
                return self.send_error(404)
            if self.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_directory:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls_directory / "server.pem", tls_directory / "server.key")
            context.load_verify_locations(tls_directory / "ca.pem")
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        collector.port = server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()


@contextmanager
def serve_grpc(collector, tls_directory):
    server = grpc.server(ThreadPoolExecutor(2))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    if tls_directory:
        names = ["server.key", "server.pem", "ca.pem"]
        key, certificate, authority = ((tls_directory / name).read_bytes() for name in names)
        credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
        collector.port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        collector.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield collector
    finally:
        server.stop(0)


def serve_collector(protocol, tls_directory=None):
    if protocol == "grpc":
        return serve_grpc(Collector(), tls_directory)
    return serve_http(Collector(), tls_directory)


def create_certificates(directory):
    for name, issuer in [("ca", None), ("other", None), ("server", "ca"), ("client", "ca")]:
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name}"
        command += f" -out {name}.pem -keyout {name}.key"
        if issuer:
            command += f" -CA {issuer}.pem -CAkey {issuer}.key"
            command += " -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)


def add_prefix(**options):
    return {PREFIX + name: value for name, value in options.items()}


def run_echo(deployment, variables):
    """Asserts that the run succeeds, and returns the log."""
    result = deployment.run_cli("run", "echo", "--input", "1", **variables)
    assert result.stdout == "1\n"
    return result.stderr


def test_worker_warns_about_unsupported_otel_values_and_still_exports(deployment):
    with serve_collector("http/protobuf") as collector:
        deployment.env |= add_prefix(
            ENDPOINT=f"http://127.0.0.1:{collector.port}", PROTOCOL="http/json"
        )
        deployment.env["OTEL_TRACES_EXPORTER"] = "otlp,console"
        worker = deployment.start_service("worker", "--log-format", "json")
        assert deployment.run_cli("call", "echo", "--input", "1").stdout == "1\n"
        stop_service(worker)
        assert collector.take_attempt_count() == 1
        lines = [json.loads(line) for line in deployment.read_log().splitlines()]
        assert [line["message"] for line in lines if line["level"] == "warn"] == [
            'OTEL_TRACES_EXPORTER: ignoring "console"; expected otlp or none',
            f"{PREFIX}PROTOCOL: http/json is not supported; using http/protobuf",
        ]
        findings = [
            finding
            for finding in deployment.run_cli_json("doctor")
            if finding["check"] == "collector"
        ]
        assert [finding["level"] for finding in findings] == ["warning", "warning", "ok"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_otel_values_are_case_insensitive_and_unknown_values_are_ignored(deployment, protocol):
    with serve_collector(protocol) as collector:
        url = f"http://127.0.0.1:{collector.port}"
        deployment.env |= add_prefix(ENDPOINT=f" {url}/ ", PROTOCOL=f" {protocol.upper()} ")
        traces_url = url if protocol == "grpc" else f"{url}/v1/traces"
        [other_protocol] = set(PROTOCOLS) - {protocol}
        for variables, expected_count, expected_warning in [
            ({"OTEL_TRACES_EXPORTER": " OTLP , "}, 1, None),
            ({"OTEL_TRACES_EXPORTER": "Console, otlp"}, 1, '"Console"'),
            ({"OTEL_TRACES_EXPORTER": "zipkin"}, 1, '"zipkin"'),
            ({"OTEL_TRACES_EXPORTER": "console,NONE"}, 0, '"console"'),
            ({"OTEL_SDK_DISABLED": "yes"}, 1, "OTEL_SDK_DISABLED"),
            ({"OTEL_TRACES_SAMPLER": "Always_Off"}, 0, None),
            ({"OTEL_TRACES_SAMPLER": "sometimes"}, 1, "OTEL_TRACES_SAMPLER"),
            (add_prefix(TRACES_PROTOCOL=protocol, PROTOCOL=other_protocol), 1, None),
            (add_prefix(TRACES_PROTOCOL="thrift"), 1, "TRACES_PROTOCOL"),
            (add_prefix(TRACES_PROTOCOL="", TRACES_ENDPOINT=""), 1, None),
            (add_prefix(TRACES_ENDPOINT=traces_url, ENDPOINT="unused"), 1, None),
            (add_prefix(COMPRESSION=" GZIP"), 1, None),
            (add_prefix(TRACES_COMPRESSION="brotli"), 1, "TRACES_COMPRESSION"),
            (add_prefix(TIMEOUT="0"), 1, None),
            (add_prefix(TIMEOUT="10s"), 1, "TIMEOUT"),
            (add_prefix(ENDPOINT="ftp://user:s3cret@127.0.0.1"), 0, "ENDPOINT must be a URL"),
        ]:
            log = run_echo(deployment, variables)
            assert collector.take_attempt_count() == expected_count, (variables, log)
            if expected_warning:
                assert expected_warning in log, (variables, log)
            else:
                assert log == "", (variables, log)
            assert "s3cret" not in log


def test_grpc_endpoint_without_scheme_uses_tls_unless_marked_insecure(deployment):
    with serve_collector("grpc") as collector:
        deployment.env |= add_prefix(ENDPOINT=f"127.0.0.1:{collector.port}", PROTOCOL="grpc")
        run_echo(deployment, {})
        assert collector.take_attempt_count() == 0
        assert run_echo(deployment, add_prefix(INSECURE="True")) == ""
        assert collector.take_attempt_count() == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_certificate_variables_configure_mutual_tls(deployment, protocol):
    create_certificates(deployment.directory)
    files = {
        "CERTIFICATE": "ca.pem",
        "CLIENT_CERTIFICATE": "client.pem",
        "CLIENT_KEY": "client.key",
    }
    generic_variables = add_prefix(**files)
    traces_variables = add_prefix(**{f"TRACES_{option}": path for option, path in files.items()})
    with serve_collector(protocol, deployment.directory) as collector:
        deployment.env |= add_prefix(
            ENDPOINT=f"https://127.0.0.1:{collector.port}", PROTOCOL=protocol
        )
        for variables in [
            generic_variables,
            traces_variables | dict.fromkeys(generic_variables, "missing.pem"),
        ]:
            assert run_echo(deployment, variables) == ""
            assert collector.take_attempt_count() == 1
            assert "accepts spans" in deployment.run_cli("doctor", **variables).stdout

        # The handshake fails.
        for overrides in [
            {"CERTIFICATE": "other.pem"},
            {"CLIENT_CERTIFICATE": "", "CLIENT_KEY": ""},
        ]:
            run_echo(deployment, generic_variables | add_prefix(**overrides))
            assert collector.take_attempt_count() == 0

        key_text = (deployment.directory / "client.key").read_text()
        for overrides, expected_error in [
            ({"CERTIFICATE": "missing.pem"}, "OTLP_CERTIFICATE: cannot read the file"),
            ({"CERTIFICATE": "ca.key"}, "has no PEM certificate"),
            ({"CLIENT_KEY": "client.pem"}, "has no PEM private key"),
            ({"CLIENT_KEY": key_text}, "CLIENT_KEY: cannot read the file"),
            ({"CLIENT_KEY": ""}, "set both"),
        ]:
            variables = generic_variables | add_prefix(**overrides)
            log = run_echo(deployment, variables)
            assert "traces are off" in log
            assert expected_error in log
            assert "PRIVATE KEY" not in log
            assert collector.take_attempt_count() == 0
            assert expected_error in deployment.run_cli("doctor", exit_code=2, **variables).stdout
