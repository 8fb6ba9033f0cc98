#!/bin/sh
# Try it: runtree run hello --input '"world"'
set -eu

name=$(tr -d '"')
[ "$name" != null ] || name=world
echo "greeting $name in attempt $RUNTREE_ATTEMPT" >&2 # stderr is the run's log
echo "Hello, $name!"

# In this script, `runtree start`, `wait`, `call` and `queue` act on behalf of this run.
