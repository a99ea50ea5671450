#!/usr/bin/env bash
# Serve an experiment's model on this machine, run the experiment against it, and stop the server.
#
#     bash memorization_experiment/run_on_server.sh dynaword-stage1-generations
#
# The arguments are those of run_memorization_experiments.py, and their targets must all use one model.
# SERVER is vllm (the default) or transformers; SERVER_FLAGS extends its command, as in "--tensor-parallel-size 2".
# vLLM serves a LoRA adapter on its base model.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/steps/environment.sh"

exit_with_error() { echo "error: $*" >&2 && exit 1; }
command -v curl >/dev/null || exit_with_error "curl is not on PATH; install it"

print_vllm_arguments() {
    "$PYTHON" -P - "$@" <<'PYTHON'
import sys
from propme.cli import run_main
from propme.generation.server.launch import build_vllm_arguments

run_main(lambda: print(*build_vllm_arguments(sys.argv[1], sys.argv[2] or None), sep="\n"))
PYTHON
}

# Use an ephemeral port, so that no request reaches a stale server for another checkpoint.
port=$("$PYTHON" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
run_command=(propme run "$@" --api-base "http://127.0.0.1:$port/v1")

next_model=$("${run_command[@]}" --next-model)
if [[ -n $next_model ]]; then
    { read -r model && read -r revision; } <<<"$next_model"$'\n'
    read -ra server_flags <<<"--host 127.0.0.1 --port $port ${SERVER_FLAGS:-}"
    case ${SERVER:-vllm} in
    vllm)
        command -v vllm >/dev/null || exit_with_error "vllm is not on PATH; install it, or set SERVER=transformers"
        arguments=$(print_vllm_arguments "$model" "$revision")
        serve_command=(vllm serve)
        while IFS= read -r argument; do serve_command+=("$argument"); done <<<"$arguments"
        ;;
    transformers)
        # The server accepts only the name it was started with, and generate_vllm.py requests MODEL@REVISION.
        [[ ${revision:-main} == main ]] || model+="@$revision"
        serve_command=("$PYTHON" -m transformers.cli.transformers serve "$model")
        ;;
    *) exit_with_error "SERVER must be vllm or transformers, got $SERVER" ;;
    esac

    log_path=$(mktemp "${TMPDIR:-/tmp}/propme-server.XXXXXX")
    echo "Starting a server on port $port; its log is $log_path" >&2
    "${serve_command[@]}" "${server_flags[@]}" >"$log_path" 2>&1 &
    server_pid=$!
    trap 'kill "$server_pid" 2>/dev/null && wait "$server_pid" || true' EXIT
    until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/health"; do
        kill -0 "$server_pid" 2>/dev/null || exit_with_error "the server stopped before it was ready; see $log_path"
        sleep 1
    done
fi
"${run_command[@]}"
