"""Publishes an order with pika, and prints the run once it ends."""

import json
import os
import uuid

import pika

url = os.environ.get("RUNTREE_AMQP_URL", "amqp://runtree:runtree@127.0.0.1")
exchange = os.environ.get("RUNTREE_NAMESPACE", "runtree") + ".submit"

with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    reply_queue = f"replies.{uuid.uuid4()}"
    channel.queue_declare(reply_queue, exclusive=True)
    properties = pika.BasicProperties(reply_to=reply_queue)
    channel.basic_publish(exchange, "order", json.dumps({"customer": "Ada"}), properties)
    _method, _properties, body = next(channel.consume(reply_queue, auto_ack=True))
    assert body is not None
    print(body.decode())
