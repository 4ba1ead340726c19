#!/bin/bash
# One long run on one node, through time limits and preemptions:
#   sbatch examples/slurm.sh --preset dabert
# sbatch's own options override these.
#SBATCH --nodes=1 --cpus-per-task=16 --mem=64G --time=04:00:00
#SBATCH --gpus-per-node=4
#SBATCH --requeue --open-mode=append --signal=B:USR1@120

processes=${PROCESSES:-${SLURM_GPUS_ON_NODE:-1}}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > processes ? SLURM_CPUS_PER_TASK / processes : 1))

# After a signal, torchrun gives its workers this long to save. It must fit in the 120 s above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$processes" main.py "$@" \
  run_dir="runs/$SLURM_JOB_ID" resume=True &
launcher=$!

save() {
  kill -TERM "$launcher"
  wait "$launcher"
}
trap 'save; scontrol requeue "$SLURM_JOB_ID"; exit' USR1  # the time limit is near
trap 'save; exit 143' TERM                                # cancelled, or preempted, after which Slurm requeues it
wait "$launcher"
