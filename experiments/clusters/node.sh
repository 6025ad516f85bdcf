#!/usr/bin/env bash
# What the cluster files run on each machine:  node.sh packages NAME... | install SHARED_DIRECTORY | head | worker
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
python=python$(cat "$project/.python-version")
python_env=~/vrec-env
variables=~/.vrec-node
mlflow_port=5000

# Ray runs this on a terminal that nobody reads, so a prompt would block it for ever.
run_apt() {
  sudo env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
    apt-get --yes -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold "$@" < /dev/null
}

install_packages() {
  if command -v cloud-init > /dev/null; then
    echo "Waiting for cloud-init to finish."
    # A nonzero status also reports errors in modules that this cluster does not need.
    sudo cloud-init status --wait || echo "cloud-init reported errors. Continuing." >&2
  fi
  # DPkg::Lock::Timeout does not apply to the package lists' lock, which Ubuntu's daily update takes after boot.
  local attempt=1 max_attempts=60
  until run_apt update; do
    if ((attempt == max_attempts)); then
      echo "apt-get update failed $max_attempts times. Its errors are above." >&2
      return 1
    fi
    echo "apt-get update failed (attempt $((attempt++)) of $max_attempts). Retrying in 10 s." >&2
    sleep 10
  done
  run_apt install "$@"
}

install() {
  local shared=$1
  if [ -z "${VREC_NODE_ENV:-}" ]; then  # it names an environment that has vrec installed already
    test -x "$python_env/bin/$python" || "$python" -m venv --clear "$python_env"
    "$python_env/bin/pip" install --quiet --constraint "$project/constraints.txt" --editable "$project"
  fi
  cat > "$variables" <<END
export PATH=$(printf %q "${VREC_NODE_ENV:-$python_env}")/bin:\$PATH
export VREC_SHARED=$(printf %q "$shared")
export VREC_STORAGE=\$VREC_SHARED/store MLFLOW_TRACKING_URI=http://127.0.0.1:$mlflow_port
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:// DO_NOT_TRACK=true
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
END
  grep -qsF .vrec-node ~/.bashrc || echo "source ~/.vrec-node" >> ~/.bashrc  # `ray down` must find ray
}

mlflow_answers() {
  python -c "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('$MLFLOW_TRACKING_URI/health')" 2>/dev/null
}

# Only drivers, which run on the head, speak to MLflow. You reach it through SSH.
start_mlflow() {
  mlflow_answers && return
  mkdir -p "$VREC_SHARED/mlflow" && cd "$VREC_SHARED/mlflow"
  setsid nohup mlflow server --host 127.0.0.1 --port "$mlflow_port" --workers 1 \
    --backend-store-uri sqlite:///mlflow.db --artifacts-destination "$PWD/artifacts" >> server.log 2>&1 < /dev/null &
  for _ in $(seq 180); do
    mlflow_answers && return
    sleep 1
  done
  echo "MLflow did not start. See $PWD/server.log" >&2
  return 1
}

if [ "$1" = packages ]; then
  install_packages "${@:2}"
  exit
fi
if [ "$1" = install ]; then
  install "$2"
  exit
fi
source "$variables"
ulimit -n "$(ulimit -Hn)" || true
ray stop
if [ "$1" = head ]; then
  (start_mlflow)
  ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
else
  ray start --address="$RAY_HEAD_IP:6379"
fi
