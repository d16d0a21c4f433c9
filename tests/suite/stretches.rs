//! Stretches of a window, and the moments at which a window changes.

use std::time::{SystemTime, UNIX_EPOCH};

use perftap_tests::*;
use serde_json::Value;

use crate::golden::lab_with_recordings;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

/// Returns a time in the open window that has a checkpoint on either side, with no work between the two.
fn mark(lab: &Lab) -> u64 {
    let mut times_ns = [0; 2];
    for time_ns in &mut times_ns {
        *time_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
        wait_until("the agent has written a later checkpoint", || {
            let window = lab.window("report -w last --json");
            number(&window["start_unix_ns"]) + window["duration_ns"].as_u64().unwrap_or(0) > *time_ns
        });
    }
    times_ns[1]
}

fn after_start(window: &Window, unix_ns: u64) -> String {
    format!("{}ns", unix_ns - number(&window["start_unix_ns"]))
}

#[test]
fn a_stretch_has_only_its_own_samples_and_counts() {
    each_user(|lab| {
        let mut job = lab.worker("--flush 20ms");
        lab.start("");
        job.have_all_done(&["split 300", "touch 5000"]);
        let first = mark(lab);
        job.have_all_done(&["tilt 300", "touch 20000"]);
        let second = mark(lab);
        job.have_all_done(&["split 300", "touch 7000"]);
        let whole = lab.stop();
        let [from, to] = [first, second].map(|mark| after_start(&whole, mark));

        let middle = lab.window(&format!("report --json --from {from} --to {to}"));
        assert_eq!(
            (number(&middle["start_unix_ns"]), number(&middle["duration_ns"])),
            (first, second - first)
        );
        assert_near(middle.count("page-faults"), 20_000, 0.005);
        assert_eq!(middle.function("split", "total"), 0);
        assert_eq!(middle.function("tilt", "total"), whole.function("tilt", "total"));
        assert!(
            middle.count("task-clock") > 290_000_000
                && middle.count("task-clock") < whole.count("task-clock") / 2
        );
        middle.assert_complete();
        assert_near(lab.window(&format!("report --json --to {from}")).count("page-faults"), 5000, 0.02);

        let folded = lab.sh(&format!("perftap export --format folded --from {from} --to {to}")).out;
        assert!(folded.contains(";tilt;") && !folded.contains(";split;"), "{folded}");
        let diff = lab.json(&format!("perftap diff 1@..{from} 1@{from}..{to} --json"));
        assert_near(number(&diff["counters"]["page-faults"]["b"]), 20_000, 0.005);
        let light =
            diff["functions"].as_array().unwrap().iter().find(|change| change["name"] == "light").unwrap();
        assert!(light["change"].as_f64().unwrap() > 0.25, "{light}");
    });
}

/// Returns every total of a window that must add up over its stretches, by a name of its own.
pub fn totals(window: &Window) -> Vec<(String, u64)> {
    let mut totals =
        vec![("samples".into(), window.samples()), ("time".into(), number(&window["duration_ns"]))];
    for (name, counter) in window["counters"].as_object().unwrap() {
        if !["resident-bytes", "rss", "gpu-memory-bytes"].contains(&name.as_str()) {
            totals.extend(counter["value"].as_u64().map(|value| (name.clone(), value)));
        }
    }
    for function in window.list("functions") {
        totals.push((format!("{} in {}", function["name"], function["module"]), number(&function["total"])));
    }
    for region in window.list("regions") {
        totals.push((format!("time of {}", region["path"]), number(&region["wall_ns"])));
    }
    if !window["gpu"].is_null() {
        for list in ["kernels", "copies", "calls"] {
            totals.push((
                list.into(),
                window.gpu_list(list).iter().map(|entry| number(&entry["time_ns"])).sum(),
            ));
        }
        totals.extend(["compute_ns", "idle_ns"].map(|field| (field.into(), window.device_ns(field))));
    }
    totals
}

/// Asserts that the totals of `parts` add up to those of `whole`, but for what each part rounds.
#[track_caller]
pub fn assert_adds_up(parts: &[Window], whole: &Window, rounding: u64) {
    let of_parts: Vec<(String, u64)> = parts.iter().flat_map(totals).collect();
    for (name, total) in totals(whole) {
        let sum: u64 = of_parts.iter().filter(|(other, _)| *other == name).map(|(_, value)| value).sum();
        // The agent's own ticks are taken from these two, which can therefore fall by one.
        let rounding =
            if ["user-time", "system-time"].contains(&name.as_str()) { 10_000_000 } else { rounding };
        assert!(sum.abs_diff(total) <= rounding, "{name}: {sum} in the parts, and {total} in the whole");
    }
}

#[test]
fn the_stretches_of_a_window_add_up_to_it() {
    let lab = lab_with_recordings();
    for (recording, index) in [("phases", 1), ("mixed", 1), ("mixed", 2), ("service", 1), ("train", 2)] {
        let report = |options: &str| lab.window(&format!("report {recording} -w {index} --json {options}"));
        let whole = report("");
        let [early, late] = [3, 8].map(|tenths| number(&whole["duration_ns"]) * tenths / 10);
        let stretches = [
            format!("--to {early}ns"),
            format!("--from {early}ns --to {late}ns"),
            format!("--from {late}ns"),
        ];
        let parts = stretches.map(|stretch| report(&stretch));
        assert_eq!(parts.iter().map(Window::samples).sum::<u64>(), whole.samples());
        assert_adds_up(&parts, &whole, if recording == "train" { 20 } else { 0 });
        assert_eq!(parts[1]["stretch"]["from_ns"], early);
        assert_says(&parts[1].warnings(), &["at this stretch's ends they are interpolated"]);

        let from_end = report(&format!("--from -{}ns", number(&whole["duration_ns"]) - late));
        assert_eq!(from_end, parts[2]);
        assert_eq!(totals(&report("--from 0")), totals(&whole));
    }
}

#[test]
fn a_burst_beside_an_end_makes_its_counter_uncertain() {
    let lab = Lab::new();
    let mut job = lab.worker("--flush 1h");
    lab.start("");
    job.have_done("touch 20000");
    let half_ns = number(&lab.stop()["duration_ns"]) / 2;
    let half = lab.window(&format!("report --json --to {half_ns}ns"));
    assert!(number(&half["stretch"]["counter_margins"]["page-faults"]) >= half.count("page-faults"));
    assert_says(&half.warnings(), &["can be wrong", "page-faults by"]);
}

#[test]
fn memory_in_a_stretch_is_what_was_held_then() {
    let lab = Lab::new();
    let program = "import sys; print('ready', flush=True)\nfor line in sys.stdin: held = b'x' * (int(line) << 20); print('done', flush=True)";
    let mut job = lab.run(&format!("--flush 20ms -- python3 -c \"{program}\""));
    lab.start("");
    job.have_done("200");
    mark(&lab);
    job.have_done("0");
    let freed = mark(&lab);
    mark(&lab);
    let whole = lab.stop();
    assert!(whole.count("resident-bytes") > 200 << 20);
    let later = lab.window(&format!("report --json --from {}", after_start(&whole, freed)));
    assert!(later.count("resident-bytes") < 50 << 20, "{}", later["counters"]);

    // The first release recorded only the peak so far.
    let old = lab_with_recordings().window("report phases -w 2 --json --from -10ms");
    assert!(old["counters"]["resident-bytes"]["value"].is_null());
    assert_says(&old.warnings(), &["only the peak so far was recorded"]);
}

#[test]
fn regions_and_waits_are_cut_in_a_window_and_in_a_snapshot() {
    for (options, verb) in [("", "stop"), ("--last 1m", "snapshot")] {
        let lab = Lab::new();
        let mut job = lab.run(&format!("--flush 20ms -- {} job", linked_host("phases.c")));
        lab.start(&format!("--off-cpu {options}"));
        job.have_all_done(&["100 0", "100 0"]);
        let began_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
        job.have_all_done(&["0 300"]);
        let whole = lab.window(&format!("{verb} --json"));
        let between = after_start(&whole, began_ns);
        let parts = ["--to", "--from"].map(|end| lab.window(&format!("report --json {end} {between}")));
        assert_adds_up(&parts, &whole, 0);
        let [solving, storing] = [(&parts[0], "job/solving"), (&parts[1], "job/storing")]
            .map(|(part, path)| [part, &whole].map(|window| number(&window.region(path)["wall_ns"])));
        assert!(
            solving[0] > solving[1] * 2 / 3 && storing[0] > storing[1] * 2 / 3,
            "{verb}: {solving:?} {storing:?}"
        );
        assert!(parts.iter().all(|part| part["dump"].is_null()));
    }
}

#[test]
fn a_stretch_that_ends_in_the_gap_at_an_exec_is_complete() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    assert_eq!(job.ask(&format!("exec {}", host("worker"))), "ready");
    job.have_done("split 50");
    let second_start_ns = number(&lab.stop()["series"][1]["start_ns"]);
    lab.window(&format!("report --json --to {}ns", second_start_ns - 1)).assert_complete();
}

#[test]
fn a_stretch_that_cannot_be_had_is_refused_with_the_windows_length() {
    let lab = lab_with_recordings();
    lab.fails(
        "perftap report phases -w 1 --from 1h",
        1,
        &["window 1 has nothing in that stretch", "it lasts"],
    );
    lab.fails("perftap report phases --from 0.2 --to 0.1", 1, &["the earlier one first"]);
    lab.fails("perftap report phases --merge --from 1h", 1, &["the longest lasts"]);
    lab.fails("perftap report phases --from soon", 2, &["1.5s from the window's start"]);
    lab.fails("perftap diff phases 1@soon 2", 1, &["1@2s..5s"]);
}

#[test]
fn a_label_with_an_at_sign_is_no_stretch() {
    let lab = Lab::new();
    lab.sh("perftap record --label 1@0..1 -- true && perftap record -- true");
    assert!(lab.json("perftap diff 1@0..1 2 --json")["a"]["stretch"].is_null());
}

#[test]
fn the_summary_says_when_other_code_took_over() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("split 1500");
    let switched_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
    job.have_done("tilt 1000");
    let window = lab.stop();
    let of_code: Vec<&Value> =
        window.list("changes").iter().filter(|change| !change["gained"].is_null()).collect();
    let [change] = of_code[..] else { panic!("{}", window["changes"]) };
    assert_eq!((&change["gained"]["name"], &change["lost"]["name"]), (&"tilt".into(), &"split".into()));
    let error_ns = number(&change["at_ns"]).abs_diff(switched_ns - number(&window["start_unix_ns"]));
    assert!(error_ns < number(&window["duration_ns"]) / 10, "{change}");

    let summary = lab.sh("perftap report").out;
    assert_says(&summary, &["at about", "took over from split"]);
    let suggested = summary.split('`').find(|text| text.starts_with("perftap diff 1@")).unwrap();
    assert_says(&lab.sh(&suggested.replace('\n', " ")).out, &["A window 1", "B window 1"]);

    lab.start("");
    job.have_done("split 2000");
    let steady = lab.stop();
    assert!(
        steady.list("changes").iter().all(|change| change["gained"].is_null() && change["lost"].is_null())
    );
}
