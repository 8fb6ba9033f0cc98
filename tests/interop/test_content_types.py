"""The content types and charsets that client libraries send with JSON bodies."""

import json

import msgpack

VALUE = {"name": "Zoë"}
# The content type, and the Python codec that encodes the body.
JSON_CONTENT_TYPES = [
    ("text/plain", "utf-8"),
    ("Text/Plain ; Charset=UTF-8", "utf-8"),
    ("text/plain; charset=us-ascii", "utf-8"),
    ("text/plain; charset=ISO-8859-1", "latin-1"),
    ('text/plain; format=flowed; charset="utf-16be"', "utf-16-be"),
    ("text/plain; charset=UTF-16", "utf-16"),
    ("application/octet-stream", "utf-8"),
    ("application/octet-stream", "utf-8-sig"),
    ("text/json", "utf-8"),
    ("application/x-json", "utf-8"),
    ("application/cloudevents+json; charset=utf-8", "utf-8"),
    ("APPLICATION/VND.ACME.ORDER.V2+JSON", "utf-8"),
    ("application/json; profile=jsonl", "utf-8"),
    ("application/json; charset=ISO-8859-1", "latin-1"),
    ("application/json; charset=ISO-8859-1", "utf-8"),
]


def encode_json(value, codec):
    return json.dumps(value, ensure_ascii=False).encode(codec)


def test_amqp_json_is_accepted_with_every_common_content_type(deployment):
    deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    for content_type, codec in JSON_CONTENT_TYPES:
        reply = amqp.call("echo", encode_json(VALUE, codec), content_type=content_type)
        assert reply.get("output") == VALUE, (content_type, reply)

    properties = {"content_type": "text/plain", "content_encoding": "ISO-8859-1"}
    assert amqp.call("echo", encode_json(VALUE, "latin-1"), **properties)["output"] == VALUE

    properties = {"content_type": "application/vnd.acme+msgpack", "reply_to": amqp.reply_queue}
    amqp.publish("echo", msgpack.packb(VALUE), **properties)
    assert msgpack.unpackb(amqp.receive_body(amqp.reply_queue))["output"] == VALUE
    assert deployment.run_cli_json("rejected", "list") == []


def test_amqp_non_json_body_is_rejected_with_generic_content_type(deployment):
    deployment.start_service("dev")
    amqp = deployment.connect_amqp()
    for content_type, body, expected_error in [
        ("text/plain", b"hello", "malformed JSON"),
        ("text/plain", encode_json(VALUE, "latin-1"), "not UTF-8"),
        ("text/plain; charset=utf-16le", b"1", "not UTF-16LE"),
        ("application/octet-stream", msgpack.packb(VALUE), "application/msgpack"),
        ("application/x-python-serialize", b"1", "application/x-python-serialize"),
        ("application/json-seq", b"1", "application/json-seq"),
    ]:
        reply = amqp.call("echo", body, content_type=content_type)
        assert reply["status"] == "rejected", reply
        assert expected_error in reply["error"]["message"], reply
    assert deployment.run_cli_json("list") == []


def test_http_json_is_accepted_with_every_common_content_type(any_deployment):
    any_deployment.write_config(
        extra_toml="[inbox.in]\n[trigger.t]\ninbox = 'in'\nactivity = 'echo'"
    )
    api = any_deployment.start_service("dev")
    for content_type, codec in JSON_CONTENT_TYPES:
        headers = {"Content-Type": content_type}
        run = api.submit_runs(encode_json({"activity": "echo", "input": VALUE}, codec), **headers)
        assert api.wait_for_run(run["id"])["output"] == VALUE, content_type
        response = api.send_request(
            "POST", "/v1/inboxes/in/items", encode_json(VALUE, codec), **headers
        )
        assert (response.status, response.json["inbox"]) == (202, "in"), content_type


def test_cross_origin_request_is_rejected_with_form_content_types(any_deployment):
    api = any_deployment.start_service("dev")
    for content_type in ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]:
        for origin in ["http://other.invalid", "null"]:
            headers = {"Content-Type": content_type, "Origin": origin}
            response = api.send_request("POST", "/v1/runs", {"activity": "echo"}, **headers)
            assert (response.status, response.json["code"]) == (403, "foreign_origin")
    assert api.get_json("/v1/runs")["runs"] == []
