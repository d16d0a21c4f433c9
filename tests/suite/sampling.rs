//! Tests samples and their stacks against work whose split is known.

use perftap_tests::*;

fn heavy_percent(heavy: f64, light: f64) -> f64 {
    100.0 * heavy / (heavy + light)
}

#[test]
fn reports_a_three_to_one_split_as_perf_does() {
    each_user(|lab| {
        let mut job = lab.worker("");
        lab.start("");
        job.have_done("split 3000");
        let window = lab.stop();
        let own = |name| window.function(name, "self_with_inlined") as f64;
        let ours = heavy_percent(own("heavy"), own("light"));
        assert!((ours - 75.0).abs() <= 3.0, "heavy has {ours}%");
        assert!(window.whole_share() >= 0.99);

        if have_program("perf") {
            lab.sh(&format!(
                "echo split 3000 | perf record -o perf.data -N -e cpu-clock:u -F 999 {}",
                host("worker")
            ));
            let report = lab.sh("perf report -i perf.data --stdio -q -F sample,symbol").out;
            let samples = |name: &str| {
                let line = report.lines().find(|line| line.trim_end().ends_with(name)).unwrap();
                line.split_whitespace().next().unwrap().parse::<f64>().unwrap()
            };
            let perfs = heavy_percent(samples("heavy"), samples("light"));
            assert!((ours - perfs).abs() <= 3.0, "we say {ours}%, and perf {perfs}%");
        }
    });
}

#[test]
fn each_window_has_its_own_label_events_and_rate() {
    let lab = Lab::new();
    let mut job = lab.worker("-F 200 -e task-clock");
    for options in ["--label slow", "--label fast -F 2000 -e task-clock,faults", "-F 0", ""] {
        lab.start(options);
        job.have_done("split 500");
        lab.stop();
    }
    let windows = lab.report();
    let labels: Vec<_> = windows.iter().map(|window| window["label"].as_str()).collect();
    assert_eq!(labels, [Some("slow"), Some("fast"), None, None]);
    for (window, hertz) in windows.iter().zip([200, 2000, 0, 200]) {
        let taken = window.samples() + window["samples"]["lost"].as_u64().unwrap();
        // The job has worked for 500 ms. Its task-clock also has what a virtual machine's host has taken.
        let (least, most) = (hertz / 2, window.count("task-clock") * hertz / 1_000_000_000);
        assert!((least * 8 / 10..=most * 12 / 10).contains(&taken), "{taken} samples at {hertz} Hz");
        assert_eq!(window["counters"].get("page-faults").is_some(), hertz == 2000);
    }
    assert_eq!(lab.window("report --json -w fast")["index"], 2);
    assert_eq!(lab.window("report --json -w 3")["samples"]["status"], "off");
}

#[test]
fn samples_another_event_by_its_period() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("--sample-event page-faults -c 100 --stack-size 4K");
    job.have_done("touch 20000");
    assert_near(lab.stop().function("touch", "self"), 200, 0.02);
}

#[test]
fn folded_stacks_show_inlined_frames_and_add_up() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("split 300");
    let window = lab.stop();
    let folded = lab.sh("perftap export --format folded").out;
    let lines: Vec<(&str, &str)> = folded.lines().map(|line| line.rsplit_once(' ').unwrap()).collect();
    assert_eq!(lines.iter().map(|line| line.1.parse::<u64>().unwrap()).sum::<u64>(), window.samples());
    let hottest = lines.iter().max_by_key(|line| line.1.parse::<u64>().unwrap()).unwrap().0;
    assert!(
        hottest.starts_with("worker;_start;") && hottest.ends_with(";main;obey;split;heavy;inlined_loop"),
        "{hottest}"
    );
    assert_says(&lab.sh("perftap report").out, &["heavy > inlined_loop"]);
}

#[test]
fn unwinds_through_a_signal_handler() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("signal 300");
    let window = lab.stop();
    assert!(
        window.share_under("on_signal") > 0.9
            && window.share_under("main") > 0.99
            && window.whole_share() > 0.99
    );
}

#[test]
fn a_stack_deeper_than_its_copy_is_said_to_be_cut() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("descend 48");
    let cut = lab.stop();
    assert!(cut.whole_share() < 0.05 && cut.share_under("main") < 0.05 && cut.share_under("descend") > 0.95);
    assert_says(&cut.warnings(), &["cut short", "--stack-size"]);
    assert_says(&lab.sh("perftap export --format folded").out, &["worker;[truncated];descend;"]);

    lab.start("--stack-size 64K");
    job.have_done("descend 48");
    assert!(lab.stop().whole_share() > 0.99);
}

#[test]
fn frame_pointers_carry_a_stack_past_its_copy() {
    let lab = Lab::new();
    lab.sh(&format!("cc -O2 -fno-omit-frame-pointer -pthread {} -o framed", staged("worker.c")));
    let mut job = lab.run("-- ./framed");
    lab.start("--stack-size 8K");
    job.have_done("descend 48");
    assert!(lab.stop().share_under("main") > 0.9);
}

#[test]
fn samples_a_program_that_has_ended_before_its_samples_are_read() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    for _ in 0..20 {
        job.have_done(&format!("system echo split 10 | {} > /dev/null", host("worker")));
    }
    let window = lab.stop();
    assert!(window.share_under("split") > 0.7 && window.whole_share() > 0.9, "{}", window.warnings());
    assert!(window.list("processes").len() > 20);
}

#[test]
fn names_the_kernel_for_root_and_says_its_share_for_others() {
    each_user(|lab| {
        let mut job = lab.worker("");
        lab.start("");
        job.have_done("touch 200000");
        let window = lab.stop();
        if window["samples"]["user_only"] == true {
            assert_ne!(lab.uid, 0);
            assert_says(&window.warnings(), &["kernel time (", "% of the CPU time) is not sampled"]);
        } else if lab.uid == 0 {
            // `touch` ends in a tail call of `munmap`, whose share depends on the machine.
            let [faults, touch, obey] =
                ["handle_mm_fault", "touch", "obey"].map(|name| window.share_under(name));
            assert!(faults > 0.1 && touch > faults && obey > 0.9, "{faults} {touch} {obey}");
        }
    });
}

#[test]
fn the_summary_fits_a_screen_and_ends_with_what_was_not_seen() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    job.have_done("threads 9");
    lab.start("--label \"$(printf 'a\\033[2Jb')\"");
    job.have_done("touch-threads 9000");
    job.have_done("split 200");
    let summary = lab.sh("perftap stop").out;
    assert!(
        summary.lines().count() <= 44 && summary.lines().all(|line| line.chars().count() <= 80),
        "{summary}"
    );
    assert!(!summary.contains('\x1b'));
    assert_says(
        &summary,
        &["Window 1 \"a\\u{1b}[2Jb\"", "page-faults", "Hottest functions", "heavy", "Busiest threads"],
    );
    assert!(summary.split("\n\n").last().unwrap().starts_with("Not seen"));
}
