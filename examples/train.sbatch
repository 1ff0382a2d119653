#!/bin/bash
# Train across any number of time limits: shortly before each, save and go back into the queue.
#
#   sbatch examples/train.sbatch --opt mine.json --set train.total_iter=1000000
#
# Submit it where `kairkit-train` is on the PATH. Flags before the script's name override these:
#SBATCH --job-name=kairkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# The warning must leave time for a step, a validation and a save. B: sends it to this script alone.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# If the machines cannot connect, name the network interface between them:
# export GLOO_SOCKET_IFNAME=eth0

warned=
trap 'interrupted=yes warned=yes; kill -USR1 $!' USR1
# scancel and preemption send SIGTERM to the tasks too. Wait for their save, and leave the queue to SLURM.
trap 'interrupted=yes warned=' TERM

# A task that has saved ends with 143, which is no reason to kill the rest at once. --wait ends any that hang.
# Some versions of srun do not inherit --cpus-per-task. In the background, since bash runs no trap during a command.
srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" kairkit-train --launcher slurm "$@" &

interrupted=yes
while [[ $interrupted ]]; do
    interrupted=
    wait $!
    status=$?
done

if [[ $warned && $status == 143 ]]; then
    # One member of an array has the array's own number, which would requeue them all.
    member=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${member:-$SLURM_JOB_ID}"
    exit
fi
exit "$status"
