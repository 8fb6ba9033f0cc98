"""Converts OTLP spans to Zipkin JSON and forwards them to a Jaeger that has no OTLP receiver.

Usage: python3 otlp_relay.py HTTP_ADDRESS ZIPKIN_ADDRESS [GRPC_ADDRESS]
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

# The values of the OTLP enums SpanKind and StatusCode.
SPAN_KIND_NAMES = {2: "server", 3: "client", 4: "producer", 5: "consumer"}
STATUS_CODE_ERROR = 2


def convert_attributes(attributes):
    """Returns OTLP attributes as Zipkin tags, whose values are strings."""
    tags = {}
    for attribute in attributes:
        value_field = attribute.value.WhichOneof("value")
        tags[attribute.key] = str(getattr(attribute.value, value_field))
    return tags


def convert_span(span, service_name):
    """Returns an OTLP span as a Zipkin v2 span, without empty fields."""
    extra_tags = {"link": span.links[0].trace_id.hex()} if span.links else {}
    if span.status.code == STATUS_CODE_ERROR:
        extra_tags["error"] = span.status.message
    if span.kind in SPAN_KIND_NAMES:
        extra_tags["span.kind"] = SPAN_KIND_NAMES[span.kind]
    if span.trace_state:
        extra_tags["w3c.tracestate"] = span.trace_state
    zipkin_span = {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parentId": span.parent_span_id.hex(),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": service_name},
        "tags": convert_attributes(span.attributes) | extra_tags,
        "annotations": [
            {
                "timestamp": event.time_unix_nano // 1000,
                "value": f"{event.name} {convert_attributes(event.attributes)}",
            }
            for event in span.events
        ],
    }
    return {name: value for name, value in zipkin_span.items() if value}


def export_spans(request, _context=None):
    spans = [
        convert_span(span, convert_attributes(resource_spans.resource.attributes)["service.name"])
        for resource_spans in request.resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]
    headers = {"Content-Type": "application/json"}
    zipkin_address = sys.argv[2]
    urlopen(Request(f"http://{zipkin_address}/api/v2/spans", json.dumps(spans).encode(), headers))
    return otlp.ExportTraceServiceResponse()


class OtlpHttpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/traces":
            return self.send_error(404)
        export_spans(otlp.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def start_grpc_server(address):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    servicer = service.TraceServiceServicer()
    servicer.Export = export_spans
    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(servicer, server)
    server.add_insecure_port(address)
    server.start()
    return server


if __name__ == "__main__":
    # The reference keeps the gRPC server from being garbage-collected.
    grpc_server = start_grpc_server(sys.argv[3]) if len(sys.argv) > 3 else None
    host, port = sys.argv[1].split(":")
    ThreadingHTTPServer((host, int(port)), OtlpHttpHandler).serve_forever()
