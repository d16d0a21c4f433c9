//! Tests rings for each thread, which a large machine gets. They are not inherited, so the agent must find
//! each new thread, and make up for what that has done before.

use std::collections::BTreeSet;

use perftap_tests::*;

fn births(lab: &Lab) -> Job {
    lab.run_with("ulimit -n 1024; PERFTAP_RINGS=thread", &format!("-- {}", host("births")))
}

/// The samples that were lost count too, because a busy machine can keep the agent from its rings.
fn samples_taken(window: &Window) -> u64 {
    window.samples() + window["samples"]["lost"].as_u64().unwrap()
}

#[test]
fn all_200_threads_that_are_born_in_a_window_are_sampled_under_their_own_names() {
    each_user(|lab| {
        let window = lab.window_over(&mut births(lab), "", &["team 200"]);
        let folded = lab.sh("perftap export --format folded").out;
        let working = folded.lines().filter(|line| line.contains(";work"));
        let names: BTreeSet<&str> = working.filter_map(|line| line.split(';').next()).collect();
        let missing: Vec<_> = (0..200).filter(|n| !names.contains(format!("team-{n}").as_str())).collect();
        assert!(missing.is_empty(), "{missing:?} in {names:?}\n{}", window.warnings());
        assert!(window.whole_share() > 0.99, "{}", window.warnings());
    });
}

#[test]
fn the_switches_of_new_threads_are_counted_from_their_birth() {
    let lab = Lab::new();
    let mut job = births(&lab);
    lab.start("--off-cpu");
    let by_the_kernel: u64 = job.ask("nap 8").parse().unwrap();
    job.expect("done");
    let window = lab.stop();
    // The main thread also switches as it reads and answers its command.
    let counted = window.count("context-switches");
    assert!((by_the_kernel..by_the_kernel + 20).contains(&counted), "{counted} against {by_the_kernel}");
    // Each thread sleeps for 500 ms or more, and the main thread waits for them.
    assert!(window.count("blocked-time") > 9 * 480_000_000);
}

#[test]
fn a_job_that_switches_too_fast_to_be_counted_keeps_its_names_and_its_new_threads() {
    let lab = Lab::new();
    let mut job = lab.run_with("PERFTAP_RINGS=thread", &format!("--outside -- {}", host("worker")));
    lab.start("");
    let agent = job.outside_agent().unwrap();
    for _ in 0..2 {
        while_suspended(agent, || job.have_done("nap 10000"));
        job.have_done("split 100");
    }
    job.have_all_done(&["spin 1", "split 500"]);
    let window = lab.stop();
    assert_says(&window.warnings(), &["context-switches", "switched faster"]);
    assert!(window.function("spin_for_ever", "total") > 0 && window.share_under("split") > 0.7, "{window:?}");
}

#[test]
fn switch_records_that_are_lost_before_the_start_cost_the_window_nothing() {
    let lab = Lab::new();
    let mut job = lab.run_with("PERFTAP_RINGS=thread", &format!("--outside -- {}", host("worker")));
    lab.sh("perftap arm");
    let agent = job.outside_agent().unwrap();
    while_suspended(agent, || job.have_done("nap 10000"));
    // The kernel reports the loss with the next record that fits.
    job.have_all_done(&["split 50", "nap 100"]);
    assert!(lab.window_over(&mut job, "", &["nap 300"]).count("context-switches") >= 300);
}

#[test]
fn code_that_a_new_thread_loads_at_once_has_names() {
    let lab = Lab::new();
    lab.sh(&format!("cc -O2 -g -shared -fPIC -DNAME=loaded_early {} -o plugin.so", staged("plugin.c")));
    let window = lab.window_over(&mut births(&lab), "", &["plugin ./plugin.so"]);
    assert!(window.share_under("loaded_early") > 0.95 && window.whole_share() > 0.95, "{window:?}");
}

#[test]
fn the_descendants_of_threads_that_were_never_seen_are_found() {
    each_user(|lab| {
        let mut job = births(lab);
        for command in ["chain 5", "daemon"] {
            let window = lab.window_over(&mut job, "", &[command]);
            assert!(samples_taken(&window) > 200, "{command}: {}", window.warnings());
            assert!(
                window.share_under("work") > 0.95 && window.whole_share() > 0.95,
                "{command}: {window:?}"
            );
        }
    });
}

#[test]
fn a_thread_that_calls_exec_keeps_its_rings() {
    let lab = Lab::new();
    let window = lab.window_over(&mut births(&lab), "", &["exec-in-thread"]);
    assert_near(samples_taken(&window), 500, 0.2);
    assert!(window.share_under("work") > 0.95 && window.share_under("main") > 0.7, "{window:?}");
}

#[test]
fn threads_that_end_before_they_are_found_are_counted_and_said_to_be_missing() {
    let lab = Lab::new();
    let window = lab.window_over(&mut births(&lab), "", &["brief 2000"]);
    assert_says(&window.warnings(), &["had already ended", "PERFTAP_RINGS=cpu"]);
    let switches = &window["counters"]["context-switches"];
    assert!(switches["value"].is_null(), "{switches}");
    assert!(window.count("task-clock") > 0);
}

#[test]
fn threads_born_under_a_new_seccomp_filter_are_left_alone_and_said_to_be_unsampled() {
    let lab = Lab::new();
    let mut job = births(&lab);
    lab.start("");
    job.have_done("forbid-perf");
    job.ask("nap 4");
    job.expect("done");
    assert_says(&lab.stop().warnings(), &["4 of 5 threads", "are not sampled", "seccomp"]);
    assert_eq!(job.finish().status, 0);
}

#[test]
fn a_thread_among_many_idle_ones_gets_whole_stacks_once_it_is_busy() {
    let lab = Lab::new();
    let mut job = lab.run_with("ulimit -l 8192; PERFTAP_RINGS=thread", &format!("-- {}", host("worker")));
    job.have_done("threads 150");
    lab.start("");
    job.have_all_done(&["split 200", "descend 24"]);
    let window = lab.stop();
    assert!(window.share_under("descend") > 0.4 && window.whole_share() > 0.95, "{}", window.warnings());
}

#[test]
fn the_rings_of_ended_threads_are_unmapped_and_so_are_all_at_the_stop() {
    let lab = Lab::new();
    let mut job = births(&lab);
    let pid = job.pid;
    let rings =
        || std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches("[perf_event]").count();
    lab.start("");
    job.have_done("team 16");
    wait_until("only the main thread has rings", || rings() == 2);
    lab.stop();
    wait_until("no ring is left", || rings() == 0);
}

#[test]
fn a_wrong_kind_of_ring_is_refused_with_the_choices() {
    Lab::new().fails("PERFTAP_RINGS=core perftap run -- true", 2, &["PERFTAP_RINGS", "cpu, thread or auto"]);
}
