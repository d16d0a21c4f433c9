//! A job's open window or schedule passes to the daemon that the job leaves behind.

use perftap_tests::*;

/// A prefix that delays the successor agent, as a crowded machine would.
const SLOW_TO_JOIN: &str = "strace -f -o /dev/null -e trace=chdir -e inject=chdir:delay_enter=400ms";

const SLOW_TO_EXEC: &str = "strace -f -o /dev/null -e trace=execve -e inject=execve:delay_enter=400ms";

const SLOW_TO_DETACH: &str = "strace -f -o /dev/null -e trace=setsid -e inject=setsid:delay_enter=50ms";

const SLOW_TO_BEGIN: &str = "strace -f -o /dev/null -e trace=fallocate -e inject=fallocate:delay_enter=400ms";

/// The ways to become a daemon. `{}` stands for the host.
const DAEMONS: [&str; 5] = [
    "{} daemon",
    "{} double-fork",
    "setsid -f {} double-fork",
    "sh -c \"{} double-fork; true\"",
    "sh -c \"{} nothing &\"",
];

const RUN: &str = "exec perftap run --";
const RUN_STARTED: &str = "exec perftap run --start --label boot --";
const BARE_PRELOAD: &str = "LD_PRELOAD=$(perftap lib-path) PERFTAP_OUTPUT=out exec";

fn is_last_generation(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/task/{pid}/children")).is_ok_and(|children| children.is_empty())
        && is_running(pid)
}

/// Gives `order` to a job that then becomes `daemon`, whose agent must come to be in `state`.
fn passes_on(hindrance: &str, launcher: &str, daemon: &str, order: &str, state: &str) {
    eprintln!("{order}: {launcher} {daemon}");
    let lab = Lab::new();
    let daemon = daemon.replace("{}", &host("hazards"));
    std::fs::write(lab.path("job"), format!("echo $$; read line; exec {daemon}")).unwrap();
    let mut job = lab.spawn(&format!("exec {hindrance} sh -c '{launcher} sh job'"));
    let first: u32 = job.line().parse().unwrap();
    lab.sh(&format!("perftap {order}"));
    job.tell("");
    wait_until("the daemon is waiting", || lab.path("waiting").exists());
    wait_until("the first process has ended", || !is_running(first));
    wait_until(
        &format!("the daemon's agent is {state}"),
        || matches!(&lab.agents()[..], [(pid, found)] if found == state && is_last_generation(*pid)),
    );
    if state == "armed" {
        lab.start("--label boot");
    }
    let window = lab.stop();
    lab.sh(": > go");
    job.finish();
    assert!(window["label"] == "boot" && window["index"] == 1);
    window.assert_complete();
}

#[test]
fn an_open_window_passes_to_the_daemon_that_survives() {
    for daemon in DAEMONS {
        passes_on("", RUN, daemon, "start --label boot", "measuring");
    }
}

#[test]
fn an_open_window_passes_on_without_a_launcher() {
    for daemon in DAEMONS {
        passes_on("", BARE_PRELOAD, daemon, "start --label boot", "measuring");
    }
}

#[test]
fn an_open_window_passes_to_an_orphan_that_has_yet_to_call_setsid() {
    if have_program("strace") {
        let daemon = "sh -c \"{} double-fork; true\"";
        passes_on(SLOW_TO_DETACH, BARE_PRELOAD, daemon, "start --label boot", "measuring");
    }
}

#[test]
fn a_window_that_began_with_the_job_passes_on() {
    passes_on("", RUN_STARTED, "{} double-fork", "status", "measuring");
    if have_program("strace") {
        passes_on(SLOW_TO_JOIN, RUN_STARTED, "{} double-fork", "status", "measuring");
    }
}

#[test]
fn an_armed_window_passes_on() {
    for daemon in DAEMONS {
        passes_on("", RUN, daemon, "arm", "armed");
    }
}

#[test]
fn an_open_window_passes_to_a_daemon_that_is_slow_to_join() {
    if have_program("strace") {
        for launcher in [RUN, BARE_PRELOAD] {
            passes_on(SLOW_TO_JOIN, launcher, "{} double-fork", "start --label boot", "measuring");
        }
    }
}

#[test]
fn an_open_window_passes_to_a_daemon_that_is_inside_exec_when_its_parent_ends() {
    if have_program("strace") {
        let daemon = "sh -c 'setsid {} nothing & sleep 0.2'";
        passes_on(SLOW_TO_EXEC, RUN, daemon, "start --label boot", "measuring");
    }
}

#[test]
fn a_window_that_is_ordered_during_exec_reaches_the_next_program() {
    if !have_program("strace") {
        return;
    }
    let lab = Lab::new();
    std::fs::write(lab.path("job"), "echo before; exec /bin/sh -c 'echo after; read line'").unwrap();
    let mut job = lab.spawn(&format!("exec {SLOW_TO_EXEC} perftap run -- sh job"));
    job.expect("before");
    lab.start("--label boot");
    job.expect("after");
    let window = lab.stop();
    assert_eq!(window["label"], "boot");
    window.assert_complete();
}

/// A worker may drop its privileges, and a session that it had begun would then be closed to its master.
#[test]
fn a_daemons_worker_leaves_the_session_to_its_master() {
    if !have_program("strace") {
        return;
    }
    for launcher in [RUN, BARE_PRELOAD] {
        let lab = Lab::new();
        let mut job =
            lab.spawn(&format!("exec {SLOW_TO_BEGIN} sh -c '{launcher} python3 {}'", staged("master.py")));
        let master = (job.line().parse().unwrap(), "idle".into());
        wait_until("the master has its agent", || lab.agents().contains(&master));
        assert_eq!(lab.agents(), [master]);
        job.finish();
    }
}

#[test]
fn a_daemon_that_overwrites_its_environment_is_measured_while_its_script_runs_on() {
    if !have_program("redis-server") {
        return;
    }
    for launcher in [RUN, BARE_PRELOAD] {
        let lab = Lab::new();
        let redis = "redis-server --port 0 --unixsocket $PWD/redis.sock --daemonize yes --pidfile $PWD/pid";
        let mut job = lab.spawn(&format!("{launcher} sh -c '{redis} > /dev/null; read line'"));
        wait_until("redis answers", || lab.try_to("redis-cli -s redis.sock ping").status == 0);
        let pid: u32 = lab.sh("cat pid").out.trim().parse().unwrap();
        let has_redis = || {
            let window = lab.window("record --for 1ms --json");
            window.assert_complete();
            window.list("processes").iter().any(|process| process["pid"] == pid)
        };
        let is_in_script = has_redis();
        job.finish();
        let (is_in_successor, agents) = (has_redis(), lab.agents());
        lab.sh("redis-cli -s redis.sock shutdown nosave");
        assert!(is_in_script && is_in_successor, "{launcher}: {is_in_script} {is_in_successor}");
        assert_eq!(agents, [(pid, "idle".into())]);
        wait_until("the session has gone with redis", || !lab.board().exists());
    }
}

#[test]
fn exit_holds_for_the_commands_of_a_survivor() {
    let lab = Lab::new();
    let script = "exec 3<&0; (read line <&3; sh -c 'echo ran; read line' <&3) &";
    std::fs::write(lab.path("job"), script).unwrap();
    let mut job = lab.spawn("exec perftap run -- sh job");
    wait_until("the first process has ended", || !is_running(job.pid));
    lab.sh("perftap exit");
    assert_eq!(job.ask(""), "ran");
    assert!(!lab.board().exists());
}

/// Each backend of PostgreSQL calls `setsid`, and `pg_ctl` leaves the server behind.
#[test]
fn postgres_has_no_thread_of_ours_and_none_of_our_work() {
    let Some(programs) = programs::postgres_directory() else { return };
    let lab = Lab::new();
    let with_path =
        |line: &str| format!("export PATH={}:$PATH PGHOST=$PWD PGDATA=data; {line}", programs.display());
    lab.sh(&with_path("initdb --no-sync -A trust > /dev/null; echo 'select 1' > query"));
    let options = "-c listen_addresses= -c unix_socket_directories=$PWD -c autovacuum=off";
    lab.sh(&with_path(&format!("perftap run -- pg_ctl start -w -l log -o \"{options}\"")));
    let idle = lab.try_to("perftap record --for 1s --json");
    let busy = lab.try_to(&with_path(
        "perftap start && pgbench -n -C -f query -t 300 postgres > /dev/null && perftap stop --json",
    ));
    let threads = lab.try_to("p=$(head -1 data/postmaster.pid); for c in $p $(cat /proc/$p/task/$p/children); do ls /proc/$c/task | wc -l; done");
    lab.sh(&with_path("pg_ctl stop -w -m immediate"));

    assert!(threads.out.lines().count() > 3 && threads.out.lines().all(|count| count == "1"), "{threads:?}");
    let [idle, busy] = [idle, busy].map(|ran| ran.windows().remove(0));
    assert!(idle.list("processes").len() > 3 && idle.count("read-bytes") < 4096, "{idle:?}");
    let ours = busy.list("functions").iter().filter(|function| function["module"] == "libperftap.so");
    let ours: u64 = ours.map(|function| function["self"].as_u64().unwrap()).sum();
    assert!(busy.samples() > 50 && ours * 50 <= busy.samples(), "{ours} of {}", busy.samples());
    wait_until("the session has gone with the server", || !lab.board().exists());
}

/// Python's resource tracker ends just after the program that has started it.
#[test]
fn a_helper_that_outlives_its_job_by_a_moment_leaves_the_window_whole() {
    let lab = Lab::new();
    let script = "from multiprocessing import resource_tracker; resource_tracker.ensure_running()";
    for window in 1..=3 {
        lab.sh(&format!("perftap run --start -- python3 -c '{script}' > /dev/null 2>&1"));
        lab.window(&format!("report --json -w {window}")).assert_complete();
        wait_until("the session has gone", || !lab.board().exists());
    }
}

#[test]
fn no_agent_is_started_for_survivors_under_a_filter_that_may_kill_for_it() {
    let lab = Lab::new();
    let line = format!("perftap run -- {} end-without-clone > /dev/null; echo $?; : > go", host("hazards"));
    assert_eq!(lab.sh(&line).out, "7\n");
}
