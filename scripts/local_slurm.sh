#!/usr/bin/env bash
# A one-node Slurm on 127.0.0.1, to try `mdsdi sweep --executor slurm`. It keeps everything in DIR.
# It needs root, and Debian's slurm-wlm and munge.
#
#   scripts/local_slurm.sh start DIR && export SLURM_CONF=DIR/slurm.conf
#   scripts/local_slurm.sh stop DIR
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
mkdir -p "$2"
dir=$(realpath "$2")
export SLURM_CONF="$dir/slurm.conf"

if [ "$1" = stop ]; then
  for daemon in slurmd slurmctld munged; do
    [ ! -f "$dir/$daemon.pid" ] || kill "$(cat "$dir/$daemon.pid")" || true
  done
  exit
fi

mkdir -p "$dir/state" "$dir/spool"
(umask 077 && head -c 128 /dev/urandom > "$dir/munge.key")
munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munged.pid" \
  --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"

# NoInAddrAny binds each daemon to the address of the host's name, so that name must be a loopback one.
cat > "$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MaxArraySize=4
KillWait=10
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=local Nodes=localhost Default=YES State=UP
CONF
unshare --uts sh -c 'hostname localhost && slurmctld && slurmd -N localhost'

for _ in $(seq 30); do
  if sinfo --noheader --format=%T 2>/dev/null | grep -qx idle; then
    echo "Slurm is up. Run: export SLURM_CONF=$SLURM_CONF"
    exit
  fi
  sleep 1
done
echo "Slurm did not come up; see $dir/slurmctld.log and $dir/slurmd.log." >&2
exit 1
