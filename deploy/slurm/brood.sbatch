#!/usr/bin/env bash
# Trains or tunes one run on a Slurm job: a coordinator on the first node, and a worker on each GPU. Use it unedited:
#
#     sbatch [Slurm flags] brood.sbatch --data PATH... --out DIR [flags of brood coordinator]
#
# --device, --threads, --kv-cache-bytes, --connect-timeout and --tls-ca go to the workers. --serve-model MODEL gives the
# job's last GPU, or the last --decode-workers N, to decode workers, which also get --context, --sinks and --batch.
# With --reward the job tunes --model, and ends by exporting DIR/model. Without it, --model is the same as --serve-model,
# and --dtype and --tokenizer are for the decode workers too.
# --cache-dir, --config and --token-file go to every process, and --reward and --python to all but the decode workers.
# BROOD_BIN names the program if it is not on PATH. See docs/launching.md.
#
#SBATCH --job-name=brood
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@20
#SBATCH --no-kill

# Commands are substituted with backticks: bash 5.2 loses a trap whose signal comes while it parses the newer form.
# shellcheck disable=SC2006

# Not -e: Slurm signals every process of a job, and a `sleep` that it ends must not end the script.
set -uo pipefail

say() { printf 'brood.sbatch: %s\n' "$*" >&2; }
refuse() { say "$@"; exit 2; }
alive() { [[ -n $1 ]] && kill -0 "$1" 2>/dev/null; }

# Sorts the arguments into the coordinator's, the workers' and the script's own.
read_flags() {
    out=${BROOD_OUT-} device=${BROOD_DEVICE:-auto} decoders=''
    token_file=${BROOD_TOKEN_FILE-} key_file=${BROOD_API_KEY_FILE-}
    coordinator_flags=() worker_flags=() reward_flags=() export_flags=() models=() model_flags=()
    local flag value
    tuning=${BROOD_REWARD:+1}
    for flag; do [[ ${flag%%=*} != --reward ]] || tuning=1; done
    while (($#)); do
        flag=${1%%=*}
        case $flag in
            --out | --device | --threads | --connect-timeout | --tls-ca | --cache-dir | --config | --token-file) ;;
            --api-key-file | --model | --decode-workers | --dtype | --tokenizer | --context | --sinks | --batch) ;;
            --reward | --python | --serve-model | --kv-cache-bytes) ;;
            *) coordinator_flags+=("$1"); shift; continue ;;
        esac
        if [[ $1 == *=* ]]; then
            value=${1#*=}
        else
            [[ $# -gt 1 && $2 != --* ]] || refuse "$flag needs a value"
            shift
            value=$1
        fi
        shift
        if ((tuning)) && [[ $flag =~ ^--(model|dtype|tokenizer)$ ]]; then
            coordinator_flags+=("$flag=$value")
            continue
        fi
        # --reward takes every word up to the next flag.
        if [[ $flag == --reward && $# -gt 0 && $1 != -* ]]; then set -- --reward "$@"; fi
        case $flag in
            --out) out=$value ;;
            --reward | --python) reward_flags+=("$flag=$value") ;;
            --device) device=$value ;;
            --decode-workers) decoders=$value ;;
            --model | --serve-model) models+=("--model=$value") ;;
            --dtype | --tokenizer | --context | --sinks | --batch) model_flags+=("$flag=$value") ;;
            --token-file) token_file=$value ;;
            --api-key-file) key_file=$value ;;
        esac
        case $flag in --out | --cache-dir | --config | --*-file) coordinator_flags+=("$flag=$value") ;; esac
        case $flag in
            --threads | --kv-cache-bytes | --connect-timeout | --tls-ca | --cache-dir | --config | --token-file)
                worker_flags+=("$flag=$value") ;;
        esac
        case $flag in --threads | --cache-dir) export_flags+=("$flag=$value") ;; esac
    done
}

check_flags() {
    [[ -n $out ]] || refuse "give --out DIR (or BROOD_OUT); the script does not read it from a settings file"
    [[ $device =~ ^(auto|cpu|cuda)$ ]] || refuse "--device must be auto, cpu or cuda: each worker is given its own GPU"
    : "${decoders:=$((${#models[@]} > 0))}"
    [[ $decoders =~ ^(0|[1-9][0-9]{0,5})$ ]] || refuse "--decode-workers must be a whole number"
    local model="a --${tuning:+serve-}model"
    (((decoders > 0) == (${#models[@]} > 0))) || refuse "decode workers need $model, and $model needs one of them"
    ((decoders > 0 || ${#model_flags[@]} == 0)) || refuse "${model_flags[0]%%=*} is for decode workers; give $model"
    models+=("${model_flags[@]}")
}

# Slurm runs a copy of this script from its spool folder, so the script's own path says nothing of the program's.
find_brood() {
    brood=`type -P -- "${BROOD_BIN:-brood}"` || brood=${BROOD_BIN:-target/release/brood}
    [[ -f $brood && -x $brood ]] || refuse "cannot find brood; put it on PATH, or set BROOD_BIN to its path"
    [[ $brood == /* ]] || brood=$PWD/$brood
}

# Runs a function of this script as each task of the job. Other nodes cannot see the spool folder, so it goes as text.
# A task or a node that fails leaves the others running.
become_srun() {
    local text
    text=`declare -f "$1"`
    exec srun --export=ALL --kill-on-bad-exit=0 --wait=0 --no-kill \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
        bash -c "$text; \"\$@\"" brood.sbatch "$@" </dev/null
}

# Prints where a task is, how many GPUs it sees, and a word that it shares with the tasks that see the same ones.
# CUDA_VISIBLE_DEVICES alone would not do: under cgroups it is 0 for every task that has a GPU to itself.
# shellcheck disable=SC2317,SC2329 # runs through srun
report_gpus() {
    local gpus view=$SLURM_NODEID/${SLURM_STEP_GPUS-}/${CUDA_VISIBLE_DEVICES-}
    IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-}"
    [[ ${gpus[0]-} != NoDevFiles ]] || gpus=()
    [[ -z ${SLURM_GPUS_PER_TASK-} && ${SLURM_TRES_PER_TASK-} != *gpu* ]] || view+=/$SLURM_LOCALID
    echo "brood-task $SLURM_NODEID $SLURM_LOCALID $SLURMD_NODENAME ${#gpus[@]} $view"
}

# Fills `places` with NODE,TASK,NAME,DEVICE for each worker. Tasks that see the same GPUs take them in turn, so each GPU
# has one worker however many tasks its node has. A job without GPUs has a worker for each task.
place_workers() {
    local census node task name gpus view i own has_gpus=0
    local -A sharers turn named
    census=`become_srun report_gpus | grep -o 'brood-task .*' | sort -k2,2n -k3,3n` ||
        { say "cannot start the job's tasks"; exit 1; }
    while read -r _ _ _ _ gpus view; do
        sharers[$view]=$((${sharers[$view]-0} + 1))
        ((gpus == 0)) || has_gpus=1
    done <<<"$census"
    if ((!has_gpus)); then
        [[ $device != cuda ]] || refuse "--device cuda, but the job has no GPU; give sbatch --gres or --gpus-per-task"
        say "the job has no GPU, so each task is a worker on the CPU"
        device=cpu
    fi
    places=()
    while read -r _ node task name gpus view; do
        ((has_gpus)) || gpus=${sharers[$view]}
        for ((i = ${turn[$view]-0}; i < gpus; i += ${sharers[$view]})); do
            if [[ $device == cpu ]]; then own=cpu; else own=cuda:$i; fi
            places+=("$node,$task,$name-${named[$node]-0},$own")
            named[$node]=$((${named[$node]-0} + 1))
        done
        turn[$view]=$((${turn[$view]-0} + 1))
    done <<<"$census"
    trainers=$((${#places[@]} - decoders))
    ((trainers > 0)) ||
        refuse "--decode-workers $decoders leaves none to train; the job has room for ${#places[@]} in all"
}

# Arguments: the program, the places and how many of them train. Then the flags that only those get, and the flags that
# only decode workers get, each after their number. The rest are for all.
# shellcheck disable=SC2317,SC2329 # runs through srun
run_workers() {
    local brood=$1 table=$2 trainers=$3 rewards=("${@:5:$4}")
    shift $((4 + $4))
    local models=("${@:2:$1}") flags=("${@:2+$1}")
    local node task name device role pids=() pid status=0
    trap 'kill "${pids[@]}" 2>/dev/null; wait; exit 143' TERM USR1
    while IFS=, read -r node task name device; do
        role=("${rewards[@]}")
        # Decode workers come last. With a reward they would tune.
        ((trainers-- > 0)) || { role=("${models[@]}"); unset BROOD_REWARD BROOD_PYTHON; }
        [[ $node == "$SLURM_NODEID" && $task == "$SLURM_LOCALID" ]] || continue
        "$brood" worker --name "$name" --device "$device" "${flags[@]}" "${role[@]}" </dev/null &
        pids+=($!)
    done <<<"$table"
    for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
    return "$status"
}

# Exports a secret from a file that only the user can read, making the file unless an earlier start of this job did.
make_secret() {
    local variable=$1 file=$secrets/$2
    if [[ ! -s $file ]]; then
        (umask 077 && mkdir -p -- "$secrets" && od -An -v -N24 -w24 -tx1 /dev/urandom | tr -d ' ' >"$file") ||
            refuse "cannot keep secrets in $secrets; set XDG_STATE_HOME, or BROOD_TOKEN and BROOD_API_KEY"
    fi
    export "$variable"="`cat -- "$file"`"
    say "to read the job's secret: export $variable=\$(cat ${file@Q})"
}

make_secrets() {
    secrets=${XDG_STATE_HOME:-~/.local/state}/brood/${SLURM_CLUSTER_NAME:-slurm}-$job
    [[ -n ${BROOD_TOKEN-}$token_file ]] || make_secret BROOD_TOKEN token
    [[ -n ${BROOD_API_KEY-}$key_file ]] || make_secret BROOD_API_KEY api-key
}

forget_secrets() {
    rm -f -- "$secrets/token" "$secrets/api-key"
    rmdir -- "$secrets" 2>/dev/null
}

steps_done() { wc -l 2>/dev/null <"$out/metrics.jsonl" || echo 0; }
has_finished() { [[ -e $out/summary.json ]]; }
has_advanced() { ((`steps_done` > first_step)); }
address_version() { stat -c '%i %y' -- "$out/address" 2>/dev/null; }

# These are variables so that the user's flags beat them. Port 0 keeps two jobs on one node apart.
start_coordinator() {
    first_step=`steps_done` old_address=`address_version`
    BROOD_LISTEN=${BROOD_LISTEN:-0.0.0.0:0} BROOD_WORKERS=${BROOD_WORKERS:-$trainers} \
        BROOD_START_TIMEOUT=${BROOD_START_TIMEOUT:-300} \
        "$brood" coordinator "${coordinator_flags[@]}" "${reward_flags[@]}" &
    coordinator=$!
}

# Workers get the address itself, since another node's view of the file may lag.
start_workers() {
    local table address
    printf -v table '%s\n' "${places[@]}"
    read -r address <"$out/address"
    say "starting $trainers training and $decoders decode workers; watch: brood status --server ${out@Q}/address"
    become_srun run_workers "$brood" "${table%$'\n'}" "$trainers" "${#reward_flags[@]}" "${reward_flags[@]}" \
        "${#models[@]}" "${models[@]}" "--coordinator=$address" "${worker_flags[@]}" &
    workers=$!
}

# After a finished run the training workers leave by themselves.
let_workers_leave() {
    local i
    for ((i = 0; i < 30; i++)); do alive "$workers" && sleep 0.1; done
}

# Rebuilds a finished tuning run's model on this node, which sees the run folder. Sets `export_status`, once.
# If time runs out, the job's next start has all of its own for this.
export_model() {
    ((tuning)) && [[ -z $export_status ]] && has_finished && [[ ! -e $out/model/config.json ]] || return 0
    let_workers_leave
    say "exporting the model to $out/model"
    "$brood" export "--model=$out" "--out=$out/model" "--device=$device" "${export_flags[@]}" &
    local exporter=$!
    while alive "$exporter"; do
        if ((stopping)) || { ((warned)) && has_advanced; }; then kill "$exporter" 2>/dev/null; fi
        sleep 0.1
    done
    wait "$exporter"
    export_status=$?
}

# Returns when the coordinator has ended, or should be stopped.
watch() {
    while alive "$coordinator" && ((!stopping)); do
        if [[ -z $workers ]]; then
            # An address file from before is stale, or that of another job whose lock will refuse this one.
            [[ `address_version` == "$old_address" ]] || start_workers
        elif ! alive "$workers" && ! has_finished; then
            # `sbatch --signal` without B: warns the tasks alone.
            wait "$workers"
            if (($? == 143)); then stopping=1; else deserted=1; fi
            return
        fi
        # Under --keep-serving the coordinator outlasts the run. Before it has workers, the folder may not be this job's.
        [[ -z $workers ]] || export_model
        # The warning may come a minute early. Leaving before the first step would requeue a short job for ever.
        if ((warned)) && { has_finished || has_advanced; }; then return; fi
        sleep 0.2
    done
}

# Sets `status` to the coordinator's.
stop_all() {
    kill "$coordinator" 2>/dev/null
    while alive "$coordinator"; do sleep 0.1; done
    wait "$coordinator"
    status=$?
    ((status != 0)) || let_workers_leave
    if alive "$workers"; then kill "$workers"; fi
    wait
}

# A job that is not running has been cancelled, or requeued already.
requeue() {
    local state
    state=`squeue --noheader --jobs="$job" --format=%T`
    if ! has_advanced; then
        say "stopped before any new step, so the script does not requeue the job; if time ran out, raise --time"
    elif [[ $state == RUNNING ]] && say "requeueing the job" && scontrol requeue "$job"; then
        return
    fi
    say "the run is saved; it resumes if Slurm requeues the job, or if you submit the same command again"
}

main() {
    [[ -n ${SLURM_JOB_ID-} ]] || refuse "submit this script: sbatch [Slurm flags] brood.sbatch --data PATH --out DIR"
    # The id of an array's last task also stands for the whole array.
    job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    warned=0 stopping=0 deserted=0 workers='' export_status=''
    trap 'warned=1' USR1
    trap 'stopping=1' TERM INT
    read_flags "$@"
    check_flags
    find_brood
    place_workers
    make_secrets
    start_coordinator
    watch
    stop_all
    if ((status == 0)); then
        export_model
        status=${export_status:-0}
    fi
    if ((deserted && (status == 143 || status == 130))); then
        say "every worker has ended before the run; mend what they report above, and submit the same command to resume"
        status=1
    elif ((status == 143 || status == 130)); then
        requeue
        exit "$status"
    fi
    forget_secrets
    exit "$status"
}

main "$@"
