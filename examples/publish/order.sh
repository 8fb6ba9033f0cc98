# Charges and packs an order. Queues a receipt for success, and a refund for failure.
set -eu
read -r order
runtree queue refund --input "$order" --when failure >/dev/null
runtree queue send-receipt --input "$order" >/dev/null
pack_run_id=$(runtree start pack --input "$order")
runtree call charge --input "$order"
[ "$(runtree wait "$pack_run_id")" = succeeded ]
