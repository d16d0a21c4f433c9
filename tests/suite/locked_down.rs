//! Tests machines that forbid perf events, and resource limits that are too low.

use nix::errno::Errno;
use perftap_tests::*;

fn confined(rules: &[(&str, Errno)]) -> String {
    let rules: Vec<String> = rules.iter().map(|(call, errno)| format!("{call}={}", *errno as i32)).collect();
    format!("{} {} --", host("confine"), rules.join(" "))
}

fn confined_worker(lab: &Lab, prefix: &str, options: &str) -> Job {
    lab.launch(&format!("{prefix} perftap run {options} -- {}", host("worker")))
}

#[test]
fn without_perf_events_a_window_has_the_procfs_figures_and_the_reason() {
    // The last case stands for a seccomp filter that kills the caller.
    for (errno, status, phrase) in [
        (Errno::EPERM, "denied", "seccomp"),
        (Errno::ENOSYS, "unsupported", "CONFIG_PERF_EVENTS"),
        (Errno::UnknownErrno, "denied", "seccomp"),
    ] {
        let lab = Lab::new();
        let prefix = confined(&[("perf_event_open", errno)]);
        let mut job = confined_worker(&lab, &format!("PMI_RANK=0 exec {prefix}"), "");
        lab.start("");
        job.have_done("split 300");
        job.have_done("write 2");
        let window = lab.stop();
        window.assert_complete();
        assert_near(window.count("user-time") + window.count("system-time"), 300_000_000, 0.2);
        assert_near(window.count("write-bytes"), 2 << 20, 0.001);
        assert!(window["metrics"]["cpus"].as_f64().unwrap() > 0.0);
        for unmeasured in
            [&window["counters"]["task-clock"], &window["counters"]["context-switches"], &window["samples"]]
        {
            assert!(unmeasured["status"] == status && unmeasured["value"].is_null(), "{unmeasured}");
            assert_says(unmeasured["why"].as_str().unwrap(), &[phrase]);
        }
        let spread = &window["ranks"]["spread"];
        assert!(spread["user-time"].is_object() && spread["samples"].is_null(), "{spread}");
        let csv = lab.sh("perftap export --format csv").out.replace('"', "");
        assert_says(&csv, &[&format!("{},samples,,samples,{status}: ", job.pid)]);
        assert_says(
            &lab.sh(&format!("{prefix} perftap doctor")).out,
            &["no software counters", phrase, "yes procfs figures"],
        );
    }
}

#[test]
fn a_filter_that_the_job_puts_on_itself_does_not_get_it_killed() {
    let lab = Lab::new();
    let mut job =
        lab.run(&format!("-- {} {}", confined(&[("perf_event_open", Errno::UnknownErrno)]), host("worker")));
    assert_says(
        &lab.window("record --json --for 100ms").warnings(),
        &["seccomp filter that may kill it", "perftap attach"],
    );
    job.have_done("split 1");
}

#[test]
fn doctor_says_what_works_and_what_would_enable_the_rest() {
    each_user(|lab| {
        let doctor = lab.json("perftap doctor --json");
        let check = |name: &str| {
            doctor["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
        };
        for name in ["sessions", "preloading", "software counters", "sampling"] {
            assert_eq!(check(name)["ok"], true, "{}", check(name));
        }
        let is_paranoid =
            std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim() == "2";
        assert_eq!(check("kernel code")["ok"], lab.uid == 0 || !is_paranoid);
        if lab.uid != 0 && is_paranoid {
            assert_says(
                check("kernel code")["detail"].as_str().unwrap(),
                &["sysctl kernel.perf_event_paranoid=1"],
            );
        }
    });
}

#[test]
fn works_without_the_calls_that_linux_4_18_lacks() {
    for options in ["", "--outside"] {
        let lab = Lab::new();
        let prefix = confined(&[("close_range", Errno::ENOSYS), ("pidfd_open", Errno::ENOSYS)]);
        let mut job = confined_worker(&lab, &format!("ulimit -n 100; exec {prefix}"), options);
        job.have_done("threads 40");
        lab.start("");
        job.have_done("touch-threads 1000");
        assert_eq!(job.finish().err, "");
        let window = &lab.report()[0];
        window.assert_complete();
        assert_near(window.count("page-faults"), 40_000, 0.01);
    }
}

#[test]
fn goes_outside_where_no_thread_can_have_a_table_of_its_own() {
    let lab = Lab::new();
    let prefix = confined(&[("close_range", Errno::ENOSYS), ("unshare", Errno::EPERM)]);
    let mut job = confined_worker(&lab, &format!("exec {prefix}"), "");
    lab.window("record --json --for 10ms").assert_complete();
    assert_says(&job.finish().err, &["measuring from outside", "close_range and unshare"]);
}

#[test]
fn measures_a_thousand_threads_under_the_usual_limits() {
    // Locked memory is counted by user, so this test has a user of its own where it can.
    let lab = if nix::unistd::geteuid().is_root() {
        Lab::of(Lock::reserve("uid", 61_000 + std::process::id() % 1000))
    } else {
        Lab::new()
    };
    let mut job = confined_worker(&lab, "ulimit -n 1024; ulimit -l 64; exec", "");
    job.have_done("threads 1000");
    job.have_done("touch-threads 1");
    lab.start("--timeout 1m");
    job.have_done("touch-threads 200");
    job.have_done("split 200");
    let window = lab.stop();
    assert_near(window.count("page-faults"), 200_000, 0.01);
    assert_eq!(window["processes"][0]["threads"].as_array().unwrap().len(), 1001);
    if window["samples"]["status"] == "ok" {
        assert!(window.function("heavy", "total") > 0);
    } else {
        assert_says(&window.warnings(), &["ulimit -l"]);
    }
}

#[test]
fn going_to_the_cpus_of_sleeping_threads_leaves_no_thread_bound_and_trips_no_filter() {
    for prefix in [String::new(), confined(&[("sched_setaffinity", Errno::UnknownErrno)])] {
        let lab = Lab::new();
        let mut job = confined_worker(&lab, &format!("exec {prefix}"), "");
        job.have_all_done(&["threads 200", "touch-threads 1"]);
        let masks = format!("grep -h Cpus_allowed_list /proc/{}/task/*/status | sort -u", job.pid);
        let before = lab.sh(&masks).out;
        lab.start("");
        assert_eq!(lab.sh(&masks).out, before);
        job.have_done("touch-threads 200");
        assert_near(lab.stop().count("page-faults"), 40_000, 0.01);
    }
}

#[test]
fn an_armed_window_whose_descriptors_fill_several_tables_counts_only_from_its_start() {
    let lab = Lab::new();
    let mut job = confined_worker(&lab, "ulimit -n 256; exec", "");
    job.have_done("threads 60");
    lab.sh("perftap arm");
    job.have_all_done(&["touch-threads 500", "split 100"]);
    lab.start("");
    job.have_done("touch-threads 2000");
    let window = lab.stop();
    window.assert_complete();
    assert_near(window.count("page-faults"), 120_000, 0.01);
    assert!(window.share_under("touch_on_request") > 0.5 && window.function("heavy", "total") == 0);
}

#[test]
fn says_the_shortfall_when_descriptors_cannot_suffice() {
    let lab = Lab::new();
    let mut job = confined_worker(&lab, "ulimit -n 48; exec", "");
    job.have_done("threads 1000");
    let window = lab.window("record --json --for 10ms --timeout 1m");
    assert!(window["counters"]["page-faults"]["value"].is_null());
    assert_says(&window.warnings(), &["limit of 48 open files", "ulimit -n"]);
    assert!(window.count("resident-bytes") > 0);
}

#[test]
fn counts_the_samples_that_it_loses() {
    let lab = Lab::new();
    let mut job = lab.worker("--outside");
    // A stopped agent cannot vary the period, so a frequency would stay up to 20% off while samples are lost.
    lab.start("-c 1000000");
    let agent = job.outside_agent().unwrap();
    while_suspended(agent, || job.have_done("split 1000"));
    // The kernel tells of a loss with the next sample on that CPU.
    let cpus = std::thread::available_parallelism().unwrap().get().min(8);
    for step in ["split 100", "hop 1"].repeat(cpus) {
        job.have_done(step);
    }
    let window = lab.stop();
    let lost = window["samples"]["lost"].as_u64().unwrap();
    assert_says(&window.warnings(), &["lost"]);
    if !window.warnings().contains("more samples may be lost") {
        assert!(lost > 0);
        // Beside the job's work, its task-clock has what a virtual machine's host has taken, which gives no samples.
        let (worked_ms, clock_ms) = (1000 + 100 * cpus as u64, window.count("task-clock") / 1_000_000);
        let taken = window.samples() + lost;
        assert!(
            (worked_ms * 9 / 10..=clock_ms * 11 / 10).contains(&taken),
            "{taken} samples in {clock_ms} ms"
        );
    }
}
