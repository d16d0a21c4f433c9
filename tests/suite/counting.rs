//! Tests counters against work whose size is known.

use perftap_tests::*;

const PAGES: u64 = 10_000;

#[test]
fn counts_old_and_new_threads_and_children_and_nothing_outside_the_window() {
    each_user(|lab| {
        let mut job = lab.worker("");
        job.have_done("child");
        job.have_done("threads 4");
        for options in ["", "-F 0"] {
            job.have_done(&format!("touch-everywhere {PAGES}"));
            lab.start(options);
            job.have_done(&format!("touch-everywhere {PAGES}"));
            let window = lab.stop();
            job.have_done(&format!("touch-everywhere {PAGES}"));
            assert_near(window.count("page-faults"), 10 * PAGES, 0.01);
            assert_eq!(lab.report().last().unwrap().count("page-faults"), window.count("page-faults"));
            window.assert_complete();
        }
    });
}

#[test]
fn gives_each_process_and_thread_its_own_share() {
    each_user(|lab| {
        let mut job = lab.worker("");
        job.have_done("child");
        job.have_done("threads 1");
        lab.start("-F 0");
        job.have_done(&format!("touch-everywhere {PAGES}"));
        let window = lab.stop();
        let faults = |task: &serde_json::Value| task["counters"]["page-faults"]["value"].as_u64().unwrap();
        let (parents, children): (Vec<_>, Vec<_>) =
            window.list("processes").iter().partition(|p| p["pid"] == job.pid);
        assert_near(faults(parents[0]), 6 * PAGES, 0.01);
        assert_near(faults(children[0]), PAGES, 0.01);
        assert_eq!(faults(parents[0]) + faults(children[0]), window.count("page-faults"));
        // The agent's thread has no row, and the main thread's row includes the threads that it spawned.
        let mut threads: Vec<u64> = parents[0]["threads"].as_array().unwrap().iter().map(faults).collect();
        threads.sort();
        assert_eq!(threads.len(), 2);
        assert_near(threads[0], PAGES, 0.01);
        assert_near(threads[1], 5 * PAGES, 0.01);
    });
}

#[test]
fn covers_threads_that_began_between_windows() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for threads in [2, 4] {
        job.have_done("threads 2");
        lab.start("");
        job.have_done(&format!("touch-threads {PAGES}"));
        assert_near(lab.stop().count("page-faults"), threads * PAGES, 0.01);
    }
}

#[test]
fn covers_an_orphan_while_the_job_lives() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- sh -c 'exec 3<&0; ({} <&3 &); exec sleep 1000'", host("worker")));
    wait_until("the subshell has gone", || {
        std::fs::read_to_string(format!("/proc/{}/comm", job.pid)).unwrap() == "sleep\n"
    });
    lab.start("");
    job.have_done(&format!("touch {PAGES}"));
    assert_near(lab.stop().count("page-faults"), PAGES, 0.01);
}

#[test]
fn a_breakpoint_counts_exactly() {
    each_user(|lab| {
        let mut job = lab.worker("");
        let event = format!("mem:{}:w", job.ask("address"));
        job.have_done("poke 50");
        lab.start(&format!("-e {event}"));
        job.have_done("poke 1234");
        assert_eq!(lab.stop().count(&event), 1234);
    });
}

#[test]
fn a_fifth_breakpoint_is_said_not_to_fit() {
    let _turn = crate::per_cpu::take_turn();
    let lab = Lab::new();
    let _job = lab.worker("");
    let window = lab.window("record --json --for 10ms -e mem:8:w,mem:16:w,mem:24:w,mem:32:w,mem:40:w");
    assert_eq!(window.count("mem:32:w"), 0);
    assert_eq!(window["counters"]["mem:40:w"]["status"], "not-counted");
    assert_says(&window.warnings(), &["mem:40:w: the CPU's breakpoint registers are all taken"]);
}

/// The main thread's context switches, as the scheduler counts them.
fn switches(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let lines = status.lines().filter(|line| line.contains("ctxt_switches"));
    lines.map(|line| line.split('\t').nth(1).unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn counts_switches_and_migrations_for_any_user() {
    each_user(|lab| {
        let mut job = lab.worker("");
        let before = switches(job.pid);
        lab.start("-F 0");
        job.have_done("nap 2000");
        let window = lab.stop();
        assert_near(window.count("context-switches"), switches(job.pid) - before, 0.01);

        if have(std::thread::available_parallelism().unwrap().get() > 1, "two CPUs") {
            lab.start("");
            job.have_done("hop 300");
            assert!((300..330).contains(&lab.stop().count("cpu-migrations")));
        }
    });
}

#[test]
fn reports_the_jobs_time_memory_and_io_without_the_agents() {
    each_user(|lab| {
        let mut job = lab.worker("");
        job.have_done("write 3");
        lab.start("");
        job.have_done("write 5");
        job.have_done("split 600");
        let window = lab.stop();
        assert_eq!(window.count("write-bytes"), (5 << 20) + 2 * "done\n".len() as u64);
        assert_eq!(window.count("read-bytes"), "write 5\nsplit 600\n".len() as u64);
        assert_near(window.count("user-time") + window.count("system-time"), 600_000_000, 0.1);
        assert!(window.count("task-clock") >= 590_000_000);
        assert!((1 << 20..64 << 20).contains(&window.count("resident-bytes")));
    });
}

#[test]
fn an_old_child_that_ends_brings_none_of_its_past_into_the_window() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- sh -c '{}; echo ended; exec sleep 1000'", host("worker")));
    job.have_done("split 500");
    job.have_done("write 9");
    lab.start("");
    assert_eq!(job.ask("exit"), "ended");
    let window = lab.stop();
    assert!(window.count("user-time") < 100_000_000, "{}", window["counters"]);
    assert!(window.count("write-bytes") < 100);
}

#[test]
fn a_missing_pmu_is_said_and_a_present_one_counts() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("split 50");
    let window = lab.stop();
    let instructions = &window["counters"]["instructions"];
    if instructions["status"] == "unsupported" {
        assert!(instructions["value"].is_null());
        assert_says(instructions["why"].as_str().unwrap(), &["PMU"]);
        assert_says(
            &lab.sh("perftap report").out,
            &["Not seen", "cycles, instructions, branch-misses, cache-misses:"],
        );
        assert!(!is_in_guest(), "the guest has a PMU");
    } else {
        assert!(window.count("instructions") > 8_000_000);
    }
}

#[test]
fn processes_that_share_a_session_are_each_counted_once() {
    let lab = Lab::new();
    let mut apart = lab.worker("");
    // The inner `perftap run` starts an agent of its own, in a child of the shell that has the outer agent.
    let mut nested = lab.run(&format!("-- sh -c 'perftap run -- {}; true'", host("worker")));
    assert_eq!(lab.agents().len(), 3);
    lab.start("");
    apart.have_done(&format!("touch {PAGES}"));
    nested.have_done(&format!("touch {}", 2 * PAGES));
    let window = lab.stop();
    assert_near(window.count("page-faults"), 3 * PAGES, 0.01);
    assert_eq!(window.list("processes").len(), 3);
}

#[test]
fn an_agent_born_under_an_open_window_is_not_counted_twice() {
    let lab = Lab::new();
    let mut job =
        lab.run(&format!("-- sh -c 'echo ready; read line; perftap run -- {}; true'", host("worker")));
    lab.start("");
    assert_eq!(job.ask("now"), "ready");
    job.have_done(&format!("touch {}", 10 * PAGES));
    assert_near(lab.stop().count("page-faults"), 10 * PAGES, 0.02);
    lab.start("");
    job.have_done(&format!("touch {PAGES}"));
    assert_near(lab.stop().count("page-faults"), PAGES, 0.01);
}

#[test]
fn misses_no_thread_while_others_come_and_go() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_done("threads 4");
    job.have_done("churn");
    let event = format!("mem:{}:w", job.ask("address"));
    for _ in 0..10 {
        lab.start(&format!("-e page-faults,{event}"));
        job.have_done("poke 100");
        job.have_done(&format!("touch-threads {PAGES}"));
        let window = lab.stop();
        assert_eq!(window.count(&event), 100);
        assert_near(window.count("page-faults"), 4 * PAGES, 0.01);
    }
}

const MIB: u64 = 1 << 20;

/// Returns the readings of a counter of memory in the window's series, one agent after another.
fn levels(window: &Window, name: &str) -> Vec<u64> {
    let readings = window.list("series").iter().filter_map(|series| series["counters"][name].as_array());
    readings.flatten().map(|bytes| bytes.as_u64().unwrap()).collect()
}

/// The programs and their agents hold a few MiB beside what they are told to.
fn in_hundreds_of_mib(bytes: u64) -> u64 {
    bytes / (100 * MIB)
}

/// Returns the distinct levels that a counter has passed through, in hundreds of MiB, from its highest on.
fn levels_from_peak(window: &Window, name: &str) -> Vec<u64> {
    let mut levels: Vec<u64> = levels(window, name).into_iter().map(in_hundreds_of_mib).collect();
    let peak = levels.iter().max().copied();
    levels.drain(..levels.iter().position(|level| Some(*level) == peak).unwrap());
    levels.dedup();
    levels
}

fn wait_until_held(lab: &Lab, verb: &str, hundreds: u64) {
    wait_until("a checkpoint has seen that", || {
        let rss = lab.window(&format!("{verb} --json"))["counters"]["rss"]["value"].as_u64();
        rss.map(in_hundreds_of_mib) == Some(hundreds)
    });
}

#[test]
fn memory_that_is_freed_falls_in_rss_and_stays_in_the_peak() {
    each_user(|lab| {
        for (number, (launch, take, release)) in (1..).zip([
            ("", "hold 200", "hold 0"),
            ("", "child 200", "reap 0"),
            ("--outside", "hold 200", "hold 0"),
        ]) {
            let mut job = lab.run(&format!("{launch} --flush 20ms -- {}", host("holder")));
            lab.start("");
            job.have_done(take);
            wait_until_held(lab, &format!("report -w {number}"), 2);
            job.have_done(release);
            let window = lab.stop();
            let from_peak = levels_from_peak(&window, "rss");
            assert_eq!((from_peak[0], from_peak.last()), (2, Some(&0)), "{take}");
            assert_eq!(levels_from_peak(&window, "resident-bytes"), [2]);
            assert_eq!(levels(&window, "rss").last(), Some(&window.count("rss")));
            assert_eq!(levels(&window, "rss").iter().max(), Some(&window.count("resident-bytes")));
            assert!(window.count("rss") > 0);
            job.finish();
            wait_until("the session has ended", || !lab.board().exists());
        }
    });
}

#[test]
fn rss_is_what_the_ranks_that_still_run_hold_and_an_exec_counts_once() {
    let lab = Lab::new();
    let launch = |rank| {
        lab.run_with(&format!("PMI_RANK={rank} PMI_SIZE=3"), &format!("--flush 20ms -- {}", host("holder")))
    };
    let mut ranks = [0, 1, 2].map(launch);
    lab.start("");
    for rank in &mut ranks {
        rank.have_done("hold 100");
    }
    wait_until_held(&lab, "report", 3);
    ranks[1].finish();
    assert_eq!(ranks[2].ask("exec 0"), "ready");
    let window = lab.stop();
    assert_eq!(["rss", "resident-bytes"].map(|name| in_hundreds_of_mib(window.count(name))), [1, 3]);
    let held_by = |rank: &Job| {
        let process = window.list("processes").iter().find(|process| process["pid"] == rank.pid).unwrap();
        process["counters"]["rss"]["value"].as_u64().unwrap()
    };
    assert_eq!(ranks.each_ref().map(|rank| in_hundreds_of_mib(held_by(rank))), [1, 0, 0]);
    assert!(held_by(&ranks[1]) == 0 && held_by(&ranks[2]) > 0);
    assert_says(&lab.sh("perftap report").out, &["rss at the end 10"]);
}

#[test]
fn a_snapshot_a_trigger_and_a_diff_see_what_is_held() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("--flush 20ms -- {}", host("holder")));
    job.have_done("hold 200");
    lab.start("--last 1m --when 'rss < 50e6'");
    assert_eq!(in_hundreds_of_mib(lab.window("snapshot --json").count("rss")), 2);
    job.have_done("hold 0");
    let window = until("the trigger has fired", || {
        lab.report().into_iter().nth(1).filter(|it| it["complete"] == true)
    });
    let from_peak = levels_from_peak(&window, "rss");
    assert_eq!((from_peak[0], from_peak.last()), (2, Some(&0)));
    assert_eq!(in_hundreds_of_mib(window.count("resident-bytes")), 2);
    lab.sh("perftap diff 1 2 --fail-if 'b.rss > a.rss / 4'");
    lab.fails("perftap diff 2 1 --fail-if 'b.rss > a.rss / 4'", 1, &["failed: b.rss"]);
}
