//! Exports that go on as the agents write.

use std::fs;

use nix::sys::signal::Signal;
use perftap_tests::*;
use serde_json::Value;

use crate::exports::read_gauges;

fn follow(lab: &Lab, options: &str) -> Job {
    lab.spawn(&format!("exec perftap export --follow {options}"))
}

/// Returns the window that a follower of the format `json` writes next.
fn next_window(follower: &mut Job) -> Window {
    let report: Value = serde_json::from_str(&follower.line()).unwrap();
    let [window] = &Window::all(&report)[..] else { panic!("a line has one window") };
    window.clone()
}

#[test]
fn each_window_is_written_once_and_whole_until_the_job_ends() {
    each_user(|lab| {
        let mut job = lab.worker("");
        lab.window_over(&mut job, "", &["touch 1000"]);
        let mut follower = follow(lab, "--format json");
        assert_near(next_window(&mut follower).count("page-faults"), 1000, 0.02);
        let taken = lab.window_over(&mut job, "", &["split 500"]);
        let followed = next_window(&mut follower);
        assert_eq!((&followed["counters"], followed.samples()), (&taken["counters"], taken.samples()));
        lab.start("");
        job.finish();
        let last = next_window(&mut follower);
        assert!(last["index"] == 3 && last["complete"] == true);
        assert_eq!(follower.finish(), Ran { status: 0, out: String::new(), err: String::new() });
    });
}

#[test]
fn a_stream_has_what_an_export_afterwards_has() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    let mut followers =
        ["csv", "folded"].map(|format| follow(&lab, &format!("--format {format} -o {format}")));
    wait_until("both follow", || lab.path("csv").exists() && lab.path("folded").exists());
    for _ in 0..3 {
        lab.window_over(&mut job, "", &["split 50"]);
    }
    job.finish();
    assert_eq!(followers.each_mut().map(|follower| follower.finish().status), [0, 0]);
    lab.sh("perftap export --format csv | cmp - csv");
    lab.sh("for w in 1 2 3; do perftap export --format folded -w $w; done | cmp - folded");
}

#[test]
fn a_whole_file_format_gets_a_file_for_each_window() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for format in ["pprof", "firefox", "perfetto"] {
        lab.fails(&format!("perftap export --follow --format {format} -o one"), 2, &["-o DIR/", "{window}"]);
    }
    lab.fails("perftap export --follow --format pprof -o '{start}'", 2, &["add {window}"]);
    lab.fails(
        "touch file; perftap export --follow --format pprof -o file/",
        1,
        &["cannot create the directory"],
    );
    assert!(!lab.path("one").exists());

    let mut into_directory = follow(&lab, "--format perfetto -o traces/");
    let mut by_pattern = follow(&lab, "--format firefox -o 'all/{window}/job.json'");
    for number in 1..=2 {
        lab.window_over(&mut job, "", &["split 50"]);
        let (trace, profile) =
            (format!("traces/window-000{number}.pftrace"), format!("all/000{number}/job.json"));
        into_directory.expect(&trace);
        by_pattern.expect(&profile);
        lab.sh(&format!("perftap export -w {number} --format perfetto | cmp - {trace}"));
        lab.sh(&format!("perftap export -w {number} --format firefox | cmp - {profile}"));
    }
    let listing = lab.sh("ls -A traces; stat -c %a traces/*").out;
    assert_eq!(listing, "window-0001.pftrace\nwindow-0002.pftrace\n600\n600\n");
    assert_eq!(
        lab.sh("perftap export --format csv -o all").out,
        "all/window-0001.csv\nall/window-0002.csv\n"
    );
}

#[test]
fn a_filter_applies_to_each_window_and_passes_over_those_that_it_does_not_fit() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-- {}", linked_host("regions.c")));
    lab.window_over(&mut job, "", &["work 100"]);
    let mut follower = follow(&lab, "--format json --region solve");
    let taken = lab.window_over(&mut job, "", &["split 300"]);
    let followed = next_window(&mut follower);
    assert!(
        followed["index"] == 2
            && followed.function("light", "self") == 0
            && taken.function("light", "self") > 0
    );
    assert_eq!(followed.samples(), taken.region("step/solve")["samples"].as_u64().unwrap());
    job.finish();
    let ran = follower.finish();
    assert_says(&ran.err, &["window 1 is left out", "no region solve"]);
    assert_eq!(ran.status, 0);
    lab.fails("perftap export --follow --format csv --thread nobody", 1, &["no thread nobody"]);
}

#[test]
fn a_snapshot_does_not_wait_for_the_open_window_and_a_signal_leaves_that_out() {
    let lab = Lab::new();
    let _job = lab.worker("--last 1m");
    lab.start("--for 1h");
    let mut followers = [follow(&lab, "--format json"), follow(&lab, "--format json")];
    lab.sh("perftap snapshot");
    assert_eq!(followers.each_mut().map(|follower| next_window(follower)["index"].as_u64()), [Some(2); 2]);
    let [mut interrupted, mut other] = followers;
    signal(interrupted.pid, Signal::SIGTERM);
    let ran = interrupted.finish();
    assert_eq!((ran.status, &*ran.out), (0, ""));
    assert_says(&ran.err, &["window 1 is left out, since it is still open"]);
    lab.stop();
    assert_eq!(next_window(&mut other)["index"], 1);
}

#[test]
fn a_number_that_is_given_back_and_a_killed_job_lose_no_window() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.window_over(&mut job, "", &["nap 1"]);
    lab.sh("perftap arm");
    let mut follower = follow(&lab, "--format json");
    assert_eq!(next_window(&mut follower)["index"], 1);
    lab.sh("perftap stop; perftap start");
    job.kill();
    let broken = next_window(&mut follower);
    assert!(broken["index"] == 2 && broken["complete"] == false);
    assert_says(&follower.finish().err, &["window 2 is incomplete"]);
}

#[test]
fn the_export_ends_when_its_reader_has_gone() {
    let lab = Lab::new();
    let _job = lab.worker("--every 50ms --for 10ms");
    let ran = lab.sh("{ perftap export --follow --format csv; echo $? >&2; } | head -n 1");
    assert_eq!((ran.out.starts_with("window,label,"), &*ran.err), (true, "0\n"));
}

#[test]
fn the_collectors_file_always_has_the_latest_closed_window() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for work in ["touch 1000", "touch 2000"] {
        lab.window_over(&mut job, "", &[work]);
    }
    lab.start("");
    let _follower = follow(&lab, "--format openmetrics -o job.prom");
    let faults = r#"events{counter="page-faults"}"#;
    wait_until("there is a file", || lab.path("job.prom").exists());
    assert_near(read_gauges(&lab, "job.prom")[faults] as u64, 2000, 0.02);
    job.have_done("touch 3000");
    lab.stop();
    wait_until("it has been replaced", || read_gauges(&lab, "job.prom")["window_number"] == 3.0);
    assert_near(read_gauges(&lab, "job.prom")[faults] as u64, 3000, 0.02);
}

#[test]
fn memory_does_not_grow_with_the_windows_that_have_been_written() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.window_over(&mut job, "", &["split 300"]);
    let mut follower = follow(&lab, "--format json");
    next_window(&mut follower);
    let mut last = 1;
    let mut heap_kib_after = |windows: u32| {
        // Copies stand in for days of windows. They appear at once, and the command that follows wakes the follower.
        let copy = format!(
            "mkdir -p copies; for n in $(seq -f %04g {} {}); do cp -rl {output}/window-0001 copies/window-$n; done
             mv copies/* {output}; perftap record --for 1ms",
            last + 1,
            last + windows,
            output = lab.output().display(),
        );
        lab.sh(&copy);
        last += windows + 1;
        while next_window(&mut follower)["index"] != last {}
        let status = fs::read_to_string(format!("/proc/{}/status", follower.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (early, late) = (heap_kib_after(50), heap_kib_after(500));
    assert!(late < early + 1024, "{early} KiB have grown to {late}");
}
