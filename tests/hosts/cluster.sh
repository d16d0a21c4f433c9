#!/bin/bash
# Runs a private cluster with Slurm and sshd. Its nodes head, n1 and n2 are namespaces, each with its own
# network, host name and /dev/shm. They are not connected to the machine's network. The script needs root.
#
#   cluster.sh up DIR                    starts the cluster, prints "ready", and stops it when its input ends
#   cluster.sh on DIR NODE UID CMD...    runs a command on a node, as that user
#
# Slurm runs DIR/prolog.sh, DIR/task-prolog.sh and DIR/epilog.sh if they exist.
set -euo pipefail
verb=$1 dir=$2
shift 2
export SLURM_CONF=$dir/slurm.conf

# Runs a command in a node's namespaces.
within() {
    local node=$1
    shift
    nsenter --target "$(cat "$dir/$node.pid")" --net --mount --uts --wd="$PWD" "$@"
}

# Repeats a command until it succeeds. It gives up once the script has run for a minute.
await() {
    until "$@" > /dev/null 2>&1; do
        if [ "$SECONDS" -gt 60 ]; then
            echo "gave up waiting for $*" >&2
            tail "$dir"/*.log >&2
            exit 1
        fi
        sleep 0.05
    done
}

# Writes the keys and the configuration files.
configure() {
    mkdir -p "$dir"/{munge,state,spool,tmp/n1,tmp/n2}
    chmod 1777 "$dir"/tmp/*
    printf '127.0.0.1 localhost\n10.77.0.1 head\n10.77.0.2 n1\n10.77.0.3 n2\n' > "$dir/hosts"
    printf 'root:*:0:0::/root:/bin/sh\nsshd:*:99:65534::/run:/bin/false\nnobody:*:65534:65534::/:/bin/sh\n' > "$dir/passwd"
    (umask 077 && head -c 128 /dev/urandom > "$dir/munge/key")
    ssh-keygen -q -t ed25519 -N '' -f "$dir/host-key"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/user-key"
    chown 65534 "$dir/user-key"
    printf 'IdentityFile %s\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n' \
        "$dir/user-key" > "$dir/ssh_config"
    for hook in prolog task-prolog epilog; do
        printf '#!/bin/sh\nexport PERFTAP=%s RECORDINGS=%s\n[ ! -e %s ] || exec %s\n' \
            "$(command -v perftap)" "$dir/recordings" "$dir/$hook.sh" "$dir/$hook.sh" > "$dir/$hook"
        chmod 755 "$dir/$hook"
    done
    cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=$dir/munge/socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
TmpFS=$dir/tmp/%n
Prolog=$dir/prolog
TaskProlog=$dir/task-prolog
Epilog=$dir/epilog
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
KillWait=2
NodeName=n[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
}

# Creates a node's namespaces, which a sleeping process keeps alive, and connects it to the head's bridge.
make_node() {
    local node=$1 address=10.77.0.$2/24 holder
    unshare --net --mount --uts sleep infinity &
    holder=$!
    echo "$holder" > "$dir/$node.pid"
    # Until unshare has executed sleep, the commands below would change this script's own namespaces.
    await grep -qx sleep "/proc/$holder/comm"
    within "$node" sh -ec "hostname $node; ip link set lo up
        mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd
        mount --bind $dir/hosts /etc/hosts; mount --bind $dir/passwd /etc/passwd
        mount --bind $dir/ssh_config /etc/ssh/ssh_config"
    if [ "$node" = head ]; then
        within head sh -ec "ip link add switch type bridge; ip address add $address dev switch; ip link set switch up"
    else
        within head sh -ec "ip link add to-$node type veth peer name eth0 netns $holder; ip link set to-$node master switch up"
        within "$node" sh -ec "ip address add $address dev eth0; ip link set eth0 up"
    fi
}

both_nodes_are_idle() { [ "$(within head sinfo --noheader --states=idle --format=%D)" = 2 ]; }

case $verb in
    up)
        # The cluster has its own pid namespace, so everything that it starts ends with its first process.
        echo $$ > "$dir/outer.pid"
        exec unshare --pid --fork --kill-child --mount-proc "$0" serve "$dir"
        ;;
    serve)
        umask 022
        configure
        make_node head 1
        make_node n1 2
        make_node n2 3
        within head munged --foreground --force --key-file="$dir/munge/key" --socket="$dir/munge/socket" \
            --pid-file=/run/munged.pid --seed-file="$dir/munge/seed" > "$dir/munged.log" 2>&1 &
        await test -S "$dir/munge/socket"
        within head slurmctld -D -c > "$dir/slurmctld.log" 2>&1 &
        for node in n1 n2; do
            within "$node" slurmd -D -N "$node" > "$dir/slurmd-$node.log" 2>&1 &
            within "$node" /usr/sbin/sshd -D -e -f /dev/null -h "$dir/host-key" -o StrictModes=no \
                -o "AuthorizedKeysFile=$dir/user-key.pub" > "$dir/sshd-$node.log" 2>&1 &
        done
        await both_nodes_are_idle
        await grep -q listening "$dir/sshd-n1.log"
        await grep -q listening "$dir/sshd-n2.log"
        echo ready
        cat
        ;;
    on)
        outer=/proc/$(cat "$dir/outer.pid")/ns
        exec nsenter --pid="$outer/pid_for_children" --mount="$outer/mnt" --wd="$PWD" \
            nsenter --target "$(cat "$dir/$1.pid")" --net --mount --uts --wd="$PWD" \
            setpriv --reuid "$2" --regid "$2" --clear-groups "${@:3}"
        ;;
esac
