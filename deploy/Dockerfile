# Build from the repository root:
#   docker build -f deploy/Dockerfile --target runtree -t runtree .
ARG RUST_IMAGE=rust:1.100-slim-trixie
ARG BASE_IMAGE=debian:trixie-slim

FROM $RUST_IMAGE AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY examples examples
COPY tests tests
RUN cargo build --profile dist --locked --package runtree-cli

# Contains only the binary. Use it as your base image, and copy runtree.toml and your programs to /app.
FROM $BASE_IMAGE AS runtree
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/dist/runtree /usr/local/bin/
COPY deploy/ready /usr/local/bin/runtree-ready
# The embedded store is disabled because its runs would be deleted with the container.
ENV RUNTREE_ALLOW_EMBEDDED=false RUNTREE_LISTEN=0.0.0.0:7420 RUNTREE_LOG_FORMAT=json
WORKDIR /app
USER 10001:10001
EXPOSE 7420
HEALTHCHECK --interval=5s --start-period=30s CMD ["runtree-ready"]
ENTRYPOINT ["runtree"]
CMD ["worker"]

FROM runtree AS example
COPY examples/publish ./
