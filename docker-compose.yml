# Runs runtree on one machine, with the activities of examples/publish. See docs/deploying.md.
#   docker compose up --build --detach --wait --scale worker=4

x-runtree: &runtree
  image: ${EXAMPLE_IMAGE:-runtree-example}
  pull_policy: never
  restart: unless-stopped
  # Exceeds runtree's shutdown timeout (`grace`, 25 s), during which a worker releases its runs.
  stop_grace_period: 35s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-settings: &settings
  RUNTREE_AMQP_URL: amqp://runtree:${RABBITMQ_PASSWORD:-runtree}@rabbitmq
  RUNTREE_REDIS_URL: redis://:${REDIS_PASSWORD:-runtree}@redis
  # Without a token, a worker serves its health probes but not /metrics.
  RUNTREE_TOKEN: ${RUNTREE_TOKEN:-}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-healthcheck-timing: &healthcheck-timing
  interval: 3s
  start_period: 90s

services:
  coordinator:
    <<: *runtree
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: example
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1.100-slim-trixie}
        BASE_IMAGE: ${BASE_IMAGE:-debian:trixie-slim}
    # If RUNTREE_TOKEN is empty, a random token locks the API. A fixed default would be public.
    entrypoint:
      - sh
      - -c
      - RUNTREE_TOKEN=$${RUNTREE_TOKEN:-$$(cat /proc/sys/kernel/random/uuid)} exec runtree coordinator
    environment:
      <<: *settings
      RUNTREE_JAEGER_URL: http://localhost:${JAEGER_PORT:-16686}
      OTEL_SERVICE_NAME: runtree-coordinator
    ports: ["127.0.0.1:${API_PORT:-7420}:7420"]
    depends_on:
      rabbitmq: { condition: service_healthy }
      redis: { condition: service_healthy }
      jaeger: { condition: service_started }

  worker:
    <<: *runtree
    environment:
      <<: *settings
      OTEL_SERVICE_NAME: runtree-worker
    depends_on:
      coordinator: { condition: service_healthy }

  rabbitmq:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.4}
    # RabbitMQ names its data directory after the hostname, so the hostname must be stable.
    hostname: rabbitmq
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: runtree
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-runtree}
    ports: ["127.0.0.1:${RABBITMQ_PORT:-5672}:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]

  redis:
    image: ${REDIS_IMAGE:-redis:8}
    restart: unless-stopped
    command: >-
      redis-server --dir /data --appendonly yes --appendfsync always --maxmemory-policy noeviction
      --requirepass ${REDIS_PASSWORD:-runtree}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-runtree}
    # No port is published: write access to Redis allows running any activity on the workers.
    volumes: ["redis:/data"]
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  jaeger:
    image: ${JAEGER_IMAGE:-cr.jaegertracing.io/jaegertracing/jaeger:2.23.0}
    restart: unless-stopped
    ports:
      - 127.0.0.1:${JAEGER_PORT:-16686}:16686
      - 127.0.0.1:${OTLP_PORT:-4318}:4318
    healthcheck:
      <<: *healthcheck-timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686"]

volumes:
  rabbitmq:
  redis:
