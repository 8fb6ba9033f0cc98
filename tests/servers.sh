# shellcheck shell=bash
# Functions for tests/run and tests/bench. They install missing dependencies, and start a private
# RabbitMQ and a private Redis that are stopped when the calling script exits.

# command_exists NAME: also searches /usr/sbin, where Debian installs rabbitmq-server.
command_exists() {
  PATH=$PATH:/usr/sbin command -v "$1" >/dev/null
}

# install_apt_packages PACKAGE...: if apt-get or root access is unavailable, prints instructions
# and exits.
install_apt_packages() {
  local sudo=
  if [ "$(id -u)" != 0 ]; then
    sudo='sudo'
  fi
  if ! command_exists apt-get || { [ -n "$sudo" ] && ! sudo -n true 2>/dev/null; }; then
    cat >&2 <<END
These packages are missing and cannot be installed automatically: $*
Install them, then run this script again:
  Debian, Ubuntu:  sudo apt-get install $*
  without root:    micromamba create -n runtree -c conda-forge python rabbitmq-server redis-server
                   micromamba activate runtree
END
    exit 1
  fi
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

install_server_dependencies() {
  local missing_packages=()
  command_exists rabbitmq-server || missing_packages+=(rabbitmq-server)
  command_exists redis-server || command_exists valkey-server || missing_packages+=(redis-server)
  command_exists openssl || missing_packages+=(openssl)
  command_exists curl || missing_packages+=(curl)
  python3 -c 'import ensurepip' 2>/dev/null || missing_packages+=(python3-venv)
  if [ ${#missing_packages[@]} != 0 ]; then
    install_apt_packages "${missing_packages[@]}"
  fi
}

# ensure_virtualenv DIRECTORY PIP_ARGUMENT...: creates a Python virtual environment, unless
# DIRECTORY/installed shows that it already exists with the same requirements.
ensure_virtualenv() {
  local directory=$1 requirements
  shift
  requirements=$(
    echo "$*"
    if [ "$1" = -r ]; then cat "$2"; fi
  )
  if [ "$(cat "$directory/installed" 2>/dev/null)" = "$requirements" ]; then
    return 0
  fi
  python3 -m venv --clear "$directory"
  "$directory/bin/pip" install --quiet --disable-pip-version-check "$@"
  echo "$requirements" >"$directory/installed"
}

# install_conda_programs PREFIX PROGRAM...: installs programs from conda-forge that are missing or
# too old in Debian. Only those programs are added to PATH, and not the rest of PREFIX/bin.
install_conda_programs() {
  local prefix=$1 program
  shift
  if [ ! -e "$prefix/bin/$1" ] && command_exists micromamba; then
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
  fi
  mkdir -p "$prefix/programs"
  for program in "$@"; do
    if [ -e "$prefix/bin/$program" ]; then
      ln -sf "../bin/$program" "$prefix/programs"
    fi
    if ! PATH=$prefix/programs:$PATH command_exists "$program"; then
      echo "$program is missing: add it to PATH, or install micromamba so that it can be downloaded" >&2
      exit 1
    fi
  done
  PATH=$prefix/programs:$PATH
}

# is_listening PORT
is_listening() {
  (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# Sets `allocated_port` to the next unused port. The sequence starts at a random port below the
# kernel's ephemeral range.
allocate_port() {
  allocated_port=${allocated_port:-$((21000 + RANDOM % 9000))}
  allocated_port=$((allocated_port + 1))
  while is_listening "$allocated_port"; do
    allocated_port=$((allocated_port + 1))
  done
}

stop_servers() {
  local process_group
  for process_group in "${server_process_groups[@]}"; do
    kill -KILL -- "-$process_group" 2>/dev/null || true
    wait "$process_group" 2>/dev/null || true
  done
  rm -rf "$servers_directory"
}

# start_server TYPE PORT [ARGUMENT...]: runs tests/server in a new process group, and waits up to
# 120 s for it to listen on PORT.
start_server() {
  local server_type=$1 port=$2
  local log_file=$servers_directory/$server_type.log
  setsid tests/server "$server_type" "$servers_directory/$server_type" "${@:2}" >"$log_file" 2>&1 </dev/null &
  local pid=$!
  server_process_groups+=("$pid")
  for _ in $(seq 1200); do
    if is_listening "$port"; then
      return 0
    fi
    kill -0 "$pid" 2>/dev/null || break
    sleep 0.1
  done
  echo "$server_type did not start on port $port:" >&2
  tail -n 30 "$log_file" >&2
  exit 1
}

# Starts Redis and RabbitMQ in `servers_directory`, and exports TEST_REDIS_URL, TEST_AMQP_URL and
# TEST_RABBITMQCTL.
start_servers() {
  local redis_port amqp_port epmd_port distribution_port variable
  servers_directory=$(mktemp -d)
  server_process_groups=()
  trap stop_servers EXIT
  for variable in redis_port amqp_port epmd_port distribution_port; do
    allocate_port
    printf -v "$variable" %d "$allocated_port"
  done
  start_server redis "$redis_port"
  start_server rabbitmq "$amqp_port" "$epmd_port" "$distribution_port"
  export TEST_REDIS_URL=redis://127.0.0.1:$redis_port
  export TEST_AMQP_URL=amqp://127.0.0.1:$amqp_port
  export TEST_RABBITMQCTL=$servers_directory/rabbitmq/rabbitmqctl
}
