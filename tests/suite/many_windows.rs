//! Choosing, merging and surveying many windows.

use std::fs;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{
    Begin, Counter, Counts, Frame, Location, Profile, Reading, Row, Sample, Sampling, Scope, Source,
    StackNode, ThreadEntry, Unit,
};
use perftap_common::spec::Rate;
use perftap_tests::*;
use serde_json::{Value, json};

use crate::golden::lab_with_recordings;
use crate::script_views::made_up::{plain_begin, write_file};
use crate::stretches::assert_adds_up;

/// This is 2027-01-15 08:00:00 UTC.
const FIRST_START_S: u64 = 1_800_000_000;

/// A made-up window of one second and 1,000 samples. Windows begin ten minutes apart.
#[derive(Clone, Copy)]
struct Routine {
    /// The other samples are in `serve`.
    in_compact: u32,
    counter: &'static str,
    count: u64,
    event: &'static str,
}

const USUAL: Routine = Routine { in_compact: 200, counter: "page-faults", count: 1000, event: "cpu-clock" };

/// Returns a window whose figures are up to `scatter` away from the usual ones.
fn scattered(number: u32, scatter: u32) -> Routine {
    let offset = (number.wrapping_mul(2_654_435_761) >> 8) % (2 * scatter + 1);
    Routine { in_compact: 200 + offset - scatter, count: u64::from(1000 + offset - scatter), ..USUAL }
}

fn write_windows(count: u32, plan: impl Fn(u32) -> Routine) -> Lab {
    let lab = Lab::own();
    for number in 1..=count {
        let (routine, window, pid) = (plan(number), WindowNumber(number), Pid(7));
        let counter = |name: &str, unit| Counter { name: name.into(), unit, source: Ok(Source::Perf) };
        let begin = Begin {
            session: "routine".into(),
            label: (number % 2 == 0).then(|| "even".into()),
            start_unix_ns: (FIRST_START_S + 600 * u64::from(number - 1)) * 1_000_000_000 + 500,
            counters: vec![counter("task-clock", Unit::Nanoseconds), counter(routine.counter, Unit::Events)],
            sampling: Some(Sampling {
                event: routine.event.into(),
                rate: Rate::Hertz(1000),
                source: Ok(Source::Perf),
            }),
            ..plain_begin(window, pid)
        };
        let sample = |index: u32| {
            let node = u32::from((index + 1) * routine.in_compact / 1000 > index * routine.in_compact / 1000);
            Sample { after_us: 999, thread: 0, cpu: 0, node, whole: true, weight: 0 }
        };
        let profile = Profile {
            threads: vec![ThreadEntry { pid, tid: Tid(7), name: "server".into() }],
            locations: ["Stub:serve", "Stub:compact"].map(|name| Location::Jit(name.into())).into(),
            nodes: [0, 1].map(|location| StackNode { caller_distance: 0, location }).into(),
            samples: (0..1000).map(sample).collect(),
            ..Profile::default()
        };
        let row = |(counter, value)| Row {
            scope: Scope::Thread(pid, Tid(7)),
            counter,
            reading: Reading::exact(value),
        };
        let rows = [(0, 1_000_000_000), (1, routine.count)].map(row).into();
        let counts = Counts { elapsed_ns: 1_000_000_000, rows, ..Counts::default() };
        write_file(&lab, begin, [Frame::Profile(profile), Frame::Counts(counts)]);
    }
    lab
}

#[test]
fn windows_are_chosen_by_range_and_by_clock_time() {
    let lab = write_windows(12, |_| USUAL);
    for (options, expected) in [
        ("-w 3-5", &[3, 4, 5][..]),
        ("-w last", &[12]),
        ("-w 1,11-", &[1, 11, 12]),
        ("--since '2027-01-15 10:40'", &[11, 12]),
        ("--since '2027-01-15 09:10:00' --until 9:30", &[2, 3, 4]),
        ("--until 2027-01-15T08:10Z", &[1, 2]),
        ("--until @1800001800 -w last", &[4]),
        ("--until 09:30 -w even", &[2, 4]),
    ] {
        let windows = Window::all(&lab.json(&format!("TZ=CET-1 perftap report --json {options}")));
        assert_eq!(
            Vec::from_iter(windows.iter().map(|window| window["index"].as_u64().unwrap())),
            expected,
            "{options}"
        );
    }
    assert_says(
        &lab.sh("TZ=CET-1 perftap report -w 2").out,
        &["Window 2 \"even\" of routine, 2027-01-15 09:10:00"],
    );
    assert_says(&lab.sh("TZ=UTC perftap report -w 2-3").out, &["day Jan 15 Jan 15 began 08:10:00 08:20:00"]);
    let outside = ["began in that time", "from 2027-01-15 08:00:00 to 2027-01-15 09:50:00"];
    lab.fails("TZ=UTC perftap report --until 2026-01-01", 1, &outside);
    lab.fails("perftap report -w 20-30", 1, &["no window \"20-30\"", "12 (even)"]);
    lab.fails("perftap report --since 14", 2, &["14:30", "2h"]);
}

#[test]
fn merged_windows_are_the_sum_of_their_parts() {
    let lab = lab_with_recordings();
    for choice in
        ["phases", "phases --rank 1", "phases --from 50ms", "service", "service --frames script", "train"]
    {
        let parts = Window::all(&lab.json(&format!("perftap report {choice} --json")));
        let merged = lab.window(&format!("report {choice} --merge --json"));
        assert_eq!(merged["merged"], Value::from_iter(parts.iter().map(|part| part["index"].clone())));
        let mut in_all = merged.clone();
        let counters = in_all.0["counters"].as_object_mut().unwrap();
        counters.retain(|name, _| parts.iter().all(|part| part["counters"][name]["value"].is_u64()));
        assert_adds_up(&parts, &in_all, 0);
        let calls = |window: &Window| {
            window.list("regions").iter().map(|region| region["calls"].as_u64().unwrap()).sum::<u64>()
        };
        assert_eq!(parts.iter().map(calls).sum::<u64>(), calls(&merged), "{choice}");
        let peaks = parts.iter().filter_map(|part| part["counters"]["resident-bytes"]["value"].as_u64());
        assert_eq!(merged["counters"]["resident-bytes"]["value"].as_u64(), peaks.max(), "{choice}");
    }
    let folded =
        |options: &str| lab.sh(&format!("perftap export phases --format folded {options} | sort")).out;
    assert_eq!(folded("--merge"), folded(""));
    assert_eq!(lab.window("report phases --merge --json")["ranks"]["measured"], 2);
}

#[test]
fn runs_of_a_job_merge_without_their_memory_adding_up_and_without_their_binary() {
    let lab = Lab::new();
    lab.sh(&format!("cp {} job", host("worker")));
    let mut job = lab.run("-- ./job");
    for _ in 0..2 {
        lab.sh("perftap start");
        job.have_all_done(&["split 100", "touch 10000"]);
        // Unlike `stop`, the command word has no report follow it, so these windows have no names of their own.
        fs::OpenOptions::new()
            .write(true)
            .open(lab.word())
            .and_then(|mut word| std::io::Write::write_all(&mut word, &5_u32.to_ne_bytes()))
            .unwrap();
        lab.wait_for_state("idle");
    }
    job.finish();
    let merged = lab.window("report --merge --json");
    assert_near(merged.count("page-faults"), 20_000, 0.01);
    assert!(merged.function("heavy", "total") > 0 && lab.files("names").is_empty());
    lab.sh("rm -r job perftap-*/.modules");
    assert_eq!(lab.window("report --merge --json")["functions"], merged["functions"]);
    assert!(lab.window("report -w 2 --json").function("heavy", "total") > 0);

    lab.sh("for run in 1 2 3; do perftap record --flush 10ms -o runs -- sleep 0.5; done");
    let peaks = Window::all(&lab.json("perftap report runs --json"))
        .into_iter()
        .map(|run| run.count("resident-bytes"));
    assert_eq!(Some(lab.window("report runs --merge --json").count("resident-bytes")), peaks.max());
}

#[test]
fn two_snapshots_of_the_same_time_are_said_to_count_twice() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("--last 1m");
    job.have_done("split 200");
    lab.sh("perftap snapshot && perftap snapshot");
    assert_says(&lab.window("report --merge --json").warnings(), &["windows 1 and 2 overlap in time"]);
}

#[test]
fn a_counter_that_only_some_windows_have_is_scaled_and_said_to_be() {
    let lab = write_windows(8, |number| Routine {
        counter: if number % 4 == 0 { "cycles" } else { "branches" },
        ..USUAL
    });
    let merged = lab.window("report --merge --json");
    assert_eq!([merged.count("cycles"), merged.count("branches")], [8000; 2]);
    assert_eq!(merged["metrics"]["cycles-per-second"], 1000.0);
    assert_says(&merged.warnings(), &["cycles: measured in 2 of the 8 windows, and scaled"]);
}

#[test]
fn windows_that_sampled_different_events_have_an_overview_but_no_sum() {
    let lab = write_windows(20, |number| Routine {
        event: if number == 9 { "cycles" } else { "cpu-clock" },
        ..USUAL
    });
    lab.fails("perftap report --merge", 1, &["window 9 sampled cycles, and an earlier one cpu-clock", "-w"]);
    assert_says(&lab.sh("perftap report").out, &["20 windows of routine"]);
}

#[test]
fn a_damaged_window_among_many_is_named() {
    let lab = write_windows(20, |_| USUAL);
    fs::write(&lab.files("rec")[6], "no recording").unwrap();
    assert_says(&lab.fails("perftap report", 1, &["window-0007", "is damaged"]).out, &["Incomplete: 7"]);
    assert_says(&lab.fails("perftap report --merge", 1, &["is damaged"]).out, &["(incomplete)", "19,000"]);
}

#[test]
fn hundreds_of_windows_are_one_screen_that_says_where_they_changed() {
    let lab = write_windows(300, |number| match number {
        143.. => Routine { in_compact: 600, ..scattered(number, 30) },
        50..70 => Routine { count: 9000, ..scattered(number, 30) },
        _ => scattered(number, 30),
    });
    let overview = lab.sh("TZ=UTC perftap report").out;
    assert!(
        overview.lines().count() <= 24 && overview.lines().all(|line| line.chars().count() <= 80),
        "{overview}"
    );
    assert_says(
        &overview,
        &[
            "300 windows of routine 2027-01-15 08:00:00 to 2027-01-17 09:50:00",
            "in windows 50-69 (2027-01-15 16:10:00): page-faults",
            "from window 143 on (2027-01-16 07:40:00): Stub:compact 19% → 60%",
            "perftap diff 1-142 143-300",
            "Stub:compact ▃▃▃▃▃▃▃▃▃▆██████████",
        ],
    );
    let merged = lab.window("report --merge --json");
    let trend = |name: &str| {
        merged["overview"]["trends"].as_array().unwrap().iter().find(|trend| trend["name"] == name).unwrap()
    };
    assert_eq!(
        (&trend("page-faults")["change"]["window"], &trend("page-faults")["change"]["back_at"]),
        (&json!(50), &json!(70))
    );
    assert_eq!(
        (&trend("cpus")["change"], &trend("Stub:compact")["values"][299]),
        (&Value::Null, &json!(0.6))
    );

    assert_says(&lab.sh("perftap report -w 150-").out, &["no figure has moved to another level"]);
}

fn is_significant(diff: &Value) -> [bool; 2] {
    let function =
        diff["functions"].as_array().unwrap().iter().find(|change| change["name"] == "Stub:compact").unwrap();
    [function, &diff["counters"]["page-faults"]].map(|change| change["significant"] == true)
}

#[test]
fn a_baseline_of_many_takes_its_margins_from_their_scatter() {
    let changed = Routine { in_compact: 330, count: 1130, ..USUAL };
    let [steady, restless] = [10, 150].map(|scatter| {
        write_windows(31, |number| if number == 31 { changed } else { scattered(number, scatter) })
    });
    assert_eq!(is_significant(&steady.json("perftap diff 1-30 31 --json")), [true; 2]);
    assert_eq!(is_significant(&steady.json("perftap diff 1-29 30 --json")), [false; 2]);
    assert_eq!(is_significant(&restless.json("perftap diff 1-30 31 --json")), [false; 2]);
    assert_says(
        &steady.sh("perftap diff 1-30 31").out,
        &["A windows 1-30", "30 merged", "by the scatter between windows"],
    );

    // The window that is judged is no part of its own baseline.
    assert_eq!(steady.json("perftap diff 1-last last --json"), steady.json("perftap diff 1-30 31 --json"));
    assert_eq!(
        steady.json("perftap diff --merge even last --json")["a"]["merged"].as_array().unwrap().len(),
        15
    );
    assert_eq!(steady.json("perftap diff even last --json")["a"]["index"], 30);

    for condition in ["significant-counters > 0", "b.page-faults > 1.1 * a.page-faults"] {
        steady.fails(&format!("perftap diff 1-30 31 --fail-if '{condition}'"), 1, &["failed"]);
        steady.sh(&format!("perftap diff 1-29 30 --fail-if '{condition}'"));
    }
    assert_says(&steady.sh("perftap diff 1-3 31").out, &["needs at least 6 of them"]);
    steady.fails("perftap diff 1 31 --fail-if 'significant-counters > 0'", 1, &["at least 6 windows"]);
}
