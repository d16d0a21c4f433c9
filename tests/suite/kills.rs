//! SIGKILL at any moment loses no closed window and leaves no session stuck.

use std::time::{SystemTime, UNIX_EPOCH};

use perftap_tests::*;

/// Every call with which a process changes a segment or a recording.
const STEPS: [&str; 7] = ["fcntl", "pwrite64", "futex", "mkdir", "ftruncate", "fallocate", "unlink"];

/// Returns a prefix that has the command killed on entering its `nth` call of that kind.
fn killer(step: &str, nth: u32) -> String {
    format!("strace -f -qq -o /dev/null -e trace={step} -e inject={step}:signal=KILL:when={nth}")
}

/// Calls `attempt` with a kill at each system call in turn, until it reports that the command finished unharmed.
fn at_each_step(mut attempt: impl FnMut(&str) -> bool) {
    if have_program("strace") {
        let kills: usize =
            STEPS.iter().map(|step| (1..).take_while(|nth| attempt(&killer(step, *nth))).count()).sum();
        assert!(kills >= 5, "only {kills} steps were found");
    }
}

fn was_killed(ran: &Ran) -> bool {
    ran.status == 128 + 9 || ran.status == -9
}

#[test]
fn a_killed_job_leaves_closed_windows_whole_and_the_open_one_nearly() {
    each_user(|lab| {
        let mut job = lab.worker("--flush 20ms");
        job.have_done("spin 1");
        let closed = lab.sample("", 50);
        lab.start("");
        job.have_done("touch 10000");
        let touched_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
        let flushed = until("a later flush", || {
            let end_ns = |w: &Window| Some(w["start_unix_ns"].as_u64()? + w["duration_ns"].as_u64()?);
            lab.report().pop().filter(|window| end_ns(window) > Some(touched_ns) && window.samples() > 0)
        });
        job.kill();
        let windows = lab.report();
        assert_eq!(windows[0], closed);
        assert_eq!(windows[1]["complete"], false);
        assert!(windows[1].samples() >= flushed.samples());
        assert_near(windows[1].count("page-faults"), 10_000, 0.01);
        assert_says(&lab.sh("perftap report -w 2").out, &["(incomplete)", "was killed"]);
    });
}

#[test]
fn a_job_killed_before_its_first_flush_has_no_counts_rather_than_zeros() {
    let lab = Lab::new();
    lab.worker("--start --flush 1h").kill();
    let window = &lab.report()[0];
    assert!(window["duration_ns"].is_null() && window["counters"]["page-faults"]["value"].is_null());
    assert_eq!(window["counters"]["page-faults"]["status"], "not-counted");
}

#[test]
fn a_controller_killed_at_any_step_of_start_opens_its_own_window_or_none() {
    let lab = Lab::new();
    let _job = lab.worker("--poll 2ms -F 0");
    at_each_step(|killer| {
        let ran = lab.try_to(&format!("{killer} perftap start --label mine --for 1h"));
        // This command takes the lock, and so finishes whatever the killed one left half done.
        let after = lab.json("perftap start --json --label next");
        assert_eq!(after["label"], if after["opened"] == true { "next" } else { "mine" }, "{killer}");
        lab.stop().assert_complete();
        was_killed(&ran)
    });
}

#[test]
fn a_controller_killed_at_any_step_of_stop_opens_no_other_window() {
    let lab = Lab::new();
    let _job = lab.worker("--poll 2ms -F 0");
    at_each_step(|killer| {
        let opened = lab.json("perftap start --json")["window"].clone();
        let ran = lab.try_to(&format!("{killer} perftap stop"));
        let window = lab.stop();
        assert!(window["index"] == opened && window["complete"] == true, "{killer}");
        was_killed(&ran)
    });
}

#[test]
fn a_controller_killed_at_any_step_of_exit_leaves_it_to_be_repeated() {
    at_each_step(|killer| {
        let lab = Lab::new();
        let mut job = lab.worker("--poll 2ms -F 0 --start");
        let ran = lab.try_to(&format!("{killer} perftap exit"));
        lab.sh("perftap exit");
        lab.report()[0].assert_complete();
        assert_eq!(job.finish().status, 0);
        was_killed(&ran)
    });
}

#[test]
fn a_job_killed_at_any_step_of_its_life_is_not_in_the_next_ones_way() {
    let lab = Lab::new();
    let mut closed = Vec::new();
    at_each_step(|killer| {
        let ran = lab.try_to(&format!("{killer} perftap run --start -F 0 -- sh -c 'exec true'"));
        let _next = lab.worker("-F 0");
        assert_eq!(lab.agents().iter().map(|agent| &*agent.1).collect::<Vec<_>>(), ["idle"], "{killer}");
        closed.push(lab.window("record --json --for 1ms"));
        lab.sh("perftap exit");
        was_killed(&ran)
    });
    let windows = if closed.is_empty() { Vec::new() } else { lab.report() };
    assert!(closed.iter().all(|window| window["complete"] == true && windows.contains(window)));
}

#[test]
fn an_agent_killed_at_any_write_does_not_hold_up_the_others() {
    if !have_program("strace") {
        return;
    }
    let lab = Lab::new();
    let _survivor = lab.worker("-F 0");
    let kills = (1..).take_while(|nth| {
        let script = "perftap start; perftap stop; perftap start --for 1ms; sleep 0.01";
        let preloaded =
            format!("{} -E LD_PRELOAD=$(perftap lib-path) sh -c '{script}'", killer("pwrite64", *nth));
        let ran = lab.try_to(&preloaded);
        lab.sh("perftap stop");
        lab.window("record --json --for 1ms").assert_complete();
        was_killed(&ran)
    });
    assert!(kills.count() >= 5);
}
