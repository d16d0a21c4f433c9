//! What was ordered of a job passes to the daemon that it leaves behind.

use perftap_tests::*;

/// As on a crowded machine, the daemon's agent takes longer to appear than any child stays young.
const SLOW_TO_JOIN: &str =
    "strace -f -o /dev/null -e trace=close_range -e inject=close_range:delay_enter=400ms";

const SLOW_TO_EXEC: &str = "strace -f -o /dev/null -e trace=execve -e inject=execve:delay_enter=400ms";

const SLOW_TO_BEGIN: &str = "strace -f -o /dev/null -e trace=fallocate -e inject=fallocate:delay_enter=400ms";

/// `{}` stands for the host.
const DAEMONS: [&str; 4] =
    ["{} daemon", "{} double-fork", "setsid -f {} double-fork", "sh -c \"{} double-fork; true\""];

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
