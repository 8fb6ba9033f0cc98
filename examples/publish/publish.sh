# Posts an order with curl, and prints the run once it ends.
set -eu
base_url=http://${RUNTREE_LISTEN:-127.0.0.1:7420}
send_request() {
  curl --silent --show-error --fail-with-body --oauth2-bearer "${RUNTREE_TOKEN:-none}" "$@"
}

run_path=$(send_request "$base_url/v1/runs" \
  --json '{"activity": "order", "input": {"customer": "Ada"}}' \
  --output /dev/null --write-out '%header{location}')
send_request "$base_url$run_path?wait=30s"
