//! Processes that cannot be read, and other architectures.

use perftap_tests::*;

use super::launch;

#[test]
fn a_refusal_is_said_with_its_way_round() {
    let lab = Lab::new();
    let mut job = launch(&lab, &host("stuck"));
    let confined = format!("{} process_vm_readv=0 -- perftap dump {}", host("confine"), job.pid);
    lab.fails(&confined, 1, &["seccomp filter", "outside the filter"]);
    job.have_done("hide");
    lab.fails(&format!("perftap dump {}", job.pid), 1, &["not dumpable", "as root"]);
    if have_root() {
        let root = Lab::of(0);
        assert_says(&Dump::of(&root, job.pid).stack("stuck"), &["main"]);
        let roots = launch(&root, &host("stuck"));
        lab.fails(&format!("perftap dump {}", roots.pid), 1, &["another user's", "as that user"]);
    }
    job.kill();
    lab.fails(&format!("perftap dump {}", job.pid), 3, &["there is no process"]);
    lab.fails("perftap dump 0", 2, &["invalid value"]);
    lab.fails("perftap dump 1 --job 1", 2, &["cannot be used with"]);
}

#[test]
fn blocked_time_that_may_not_be_read_is_stated() {
    let lab = Lab::new();
    let confined = format!("{} process_vm_readv=0 -- perftap run -- {}", host("confine"), host("stuck"));
    let mut job = launch(&lab, &confined);
    let window = lab.window("record --off-cpu --for 50ms --json");
    assert_eq!(window["blocked_without_stack_ns"], window.count("blocked-time"));
    assert_says(&window.warnings(), &["blocked stacks", "seccomp filter"]);
    job.have_done("naps 1 1");
}

#[test]
fn a_process_that_ends_during_a_dump_is_left_out_and_named() {
    let lab = Lab::new();
    let job = launch(&lab, "sh -c 'echo ready; for _ in 1 2 3; do while :; do /bin/true; done & done; wait'");
    let (dump, pid) = until("a process has ended in a dump", || {
        let dump = Dump::of(&lab, job.pid);
        let warning =
            dump.warnings().lines().find(|line| line.ends_with("ended during the dump"))?.to_owned();
        let pid: u32 = warning.split("(pid ").nth(1)?.split(' ').next()?.parse().unwrap();
        Some((dump, pid))
    });
    assert!(dump.threads().iter().all(|thread| thread["pid"] != pid));
}

#[test]
fn on_aarch64_under_yama_only_a_launched_job_is_read() {
    if !Guest::aarch64().hosts(&["stuck.c"]).sysctl("kernel.yama.ptrace_scope", "1").enter() {
        return;
    }
    let lab = Lab::new();
    let bare = launch(&lab, &host("stuck"));
    let remedy = ["kernel.yama.ptrace_scope=1", "`perftap run`"];
    lab.fails(&format!("perftap dump {}", bare.pid), 1, &remedy);
    lab.sh(&format!("perftap attach {}", bare.pid));
    assert_says(&lab.window("record --off-cpu --for 0.2s --json").warnings(), &remedy);
    lab.sh("perftap exit");

    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", host("stuck")));
    job.have_all_done(&["deadlock", "block"]);
    wait_until_blocked(job.pid, 14);
    let dump = Dump::once_it_says(&lab, job.pid, &["deadlock", &place_of("stuck.c", "audit waits")]);
    for name in
        ["in_read", "in_poll", "in_sleep", "in_semaphore", "in_accept", "with_alloca", "with_alignment"]
    {
        let stack = dump.stack(name);
        assert!(dump.thread(name)["whole"] == true && stack.contains(name), "{name}: {stack}");
    }
    let window = lab.window("record --off-cpu --for 2s --json");
    assert!(window.list("blocked_in").iter().any(|function| function["name"] == "audit"));
}
