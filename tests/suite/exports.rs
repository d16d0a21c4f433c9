//! Tests each export with a reader from another project.

use std::collections::BTreeMap;
use std::fs;

use perftap_tests::*;
use serde_json::{Value, json};

const FORMATS: [&str; 6] = ["pprof", "firefox", "perfetto", "folded", "csv", "json"];

/// Text with special characters, short enough for a thread's name.
const ODD: &str = "=<b>\"a;\n\x1b[1m,'";

/// Returns what the format's reader sees in `perftap export OPTIONS`. If the reader is missing, the test is skipped.
pub fn read(lab: &Lab, format: &str, options: &str) -> Option<Value> {
    read_with(lab, format, options, "")
}

fn read_with(lab: &Lab, format: &str, options: &str, reader_options: &str) -> Option<Value> {
    let (python, node) = (tools().join("numpy/bin/python3"), tools().join("node/bin"));
    let has_module =
        |name| have(lab.try_to(&format!("{} -c 'import {name}'", python.display())).status == 0, name);
    let has_npm = |name| have(node.join(name).exists(), name);
    let has_reader = match format {
        "pprof" => has_module("re") && have_program("go"),
        "firefox" => has_module("json") && has_npm("profiler-cli"),
        "perfetto" => has_module("perfetto"),
        "folded" => has_module("playwright") && has_npm("speedscope") && have_program("chromium"),
        _ => has_module(format),
    };
    has_reader.then(|| {
        lab.sh(&format!("perftap export --format {format} {options} -o export.{format}"));
        let (node, python, script) = (node.display(), python.display(), staged("readers.py"));
        lab.json(&format!("PATH={node}:$PATH {python} {script} {format} export.{format} {reader_options}"))
    })
}

/// Records two windows with samples, the first with regions in several threads, and one of counters only.
/// The program is gone by the time that they are read.
fn three_windows() -> (Lab, Vec<Window>) {
    let lab = Lab::new();
    lab.sh(&format!("cp {} job", linked_host("regions.c")));
    let mut job = lab.run("-- ./job");
    for (options, work) in [("-l first", "threads 2"), ("-l second", "split 300"), ("-F 0", "work 5000")] {
        lab.start(options);
        job.have_done(work);
        lab.stop();
    }
    job.finish();
    lab.sh("rm job");
    let windows = lab.report();
    assert!(windows[1].function("heavy", "self") > 100);
    (lab, windows)
}

#[track_caller]
fn assert_samples(seen: &Value, windows: &[Window]) {
    let mut reported: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for function in windows.iter().flat_map(|window| window.list("functions")) {
        let name = match [&function["name"], &function["module"]].map(|text| text.as_str().unwrap()) {
            ["[unknown]", module] if module != "[unknown]" => format!("[unknown in {module}]"),
            [name, _] => name.into(),
        };
        let sums = reported.entry(name).or_default();
        sums[0] += function["self"].as_u64().unwrap();
        sums[1] += function["total"].as_u64().unwrap();
    }
    assert_eq!(sum(&seen["self"]), windows.iter().map(Window::samples).sum::<u64>());
    for (name, [own, _]) in &reported {
        assert_eq!(seen["self"][name].as_u64().unwrap_or(0), *own, "{name}");
    }
    // Totals of one name cannot be added up where several modules have it.
    for name in ["main", "nest", "heavy", "light"] {
        assert_eq!(seen["total"][name].as_u64(), reported.get(name).map(|sums| sums[1]), "{name}");
    }
}

fn sum(counts: &Value) -> u64 {
    counts.as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum()
}

pub fn slices<'a>(seen: &'a Value, name: &str) -> Vec<&'a Value> {
    seen["slices"].as_array().unwrap().iter().filter(|slice| slice["name"] == name).collect()
}

#[track_caller]
fn assert_windows_are_slices(seen: &Value, windows: &[Window]) {
    for (name, window) in ["window 1: first", "window 2: second", "window 3"].into_iter().zip(windows) {
        let lengths: Vec<_> = slices(seen, name).iter().map(|slice| &slice["ns"]).collect();
        assert_eq!(lengths, [&window["duration_ns"]], "{name}");
    }
}

#[test]
fn pprof_has_the_samples_of_the_report_and_can_choose_a_window() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "pprof", "") else { return };
    assert_samples(&seen, &windows);
    assert_says(seen["heading"].as_str().unwrap(), &["File: job", "window 3: no samples were taken"]);
    assert_samples(&read_with(&lab, "pprof", "", "-tagfocus=label=second").unwrap(), &windows[1..2]);
}

#[test]
fn samples_of_unlike_windows_keep_what_they_stand_for() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for (options, work) in [("-F 250", "split 100"), ("-c 100 --sample-event page-faults", "touch 5000")] {
        lab.start(options);
        job.have_done(work);
        lab.stop();
    }
    let windows = lab.report();
    let Some(faults) = read_with(&lab, "pprof", "", "-sample_index=page-faults") else { return };
    assert_eq!(sum(&faults["self"]), 100 * windows[1].samples());
    let time = read_with(&lab, "pprof", "", "-sample_index=cpu -unit=ms").unwrap();
    assert_eq!(sum(&time["self"]), 4 * windows[0].samples());
    assert_says(&lab.sh("perftap export --format folded").err, &["do not add up", "-w"]);
    if let Some(seen) = read(&lab, "firefox", "-w 2") {
        assert_samples(&seen, &windows[1..]);
        let text = fs::read_to_string(lab.path("export.firefox")).unwrap();
        assert!(text.contains("profilingEndTime") && !text.contains("threadCPUDelta"));
    }
}

#[test]
fn the_firefox_profiler_has_samples_windows_and_regions() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "firefox", "") else { return };
    assert_samples(&seen, &windows);
    assert_windows_are_slices(&seen, &windows);
    assert_eq!(["outer", "inner", "leaf"].map(|name| slices(&seen, name).len()), [6, 12, 12]);
    assert_near(seen["cpu_ms"].as_f64().unwrap() as u64, sum(&seen["self"]), 0.1);
    let faults = format!("page-faults {}", windows[0].count("page-faults"));
    assert_says(seen["first_window"].as_str().unwrap(), &[&faults]);
}

#[test]
fn perfetto_has_windows_regions_counter_tracks_and_samples() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "perfetto", "") else { return };
    assert_samples(&seen, &windows);
    assert_windows_are_slices(&seen, &windows);
    assert_eq!(slices(&seen, "not measured").len(), 2);
    for path in ["outer", "outer/inner", "outer/inner/leaf"] {
        let (calls, region) = (slices(&seen, path), windows[0].region(path));
        assert_eq!(region["calls"], calls.len());
        let wall_ns = calls.iter().map(|call| call["ns"].as_u64().unwrap()).sum();
        assert_near(wall_ns, region["wall_ns"].as_u64().unwrap(), 0.01);
    }

    let seen = read(&lab, "perfetto", "-w second").unwrap();
    let notes = &slices(&seen, "window 2: second")[0]["notes"];
    for (name, counter) in windows[1]["counters"].as_object().unwrap() {
        let area = seen["areas"][name].as_f64().map(|area| area.round() as u64);
        if counter["value"].is_null() {
            assert_says(notes[name].as_str().unwrap(), &[counter["status"].as_str().unwrap()]);
            assert_eq!(area, None, "{name}");
        } else {
            assert_eq!(notes[name], counter["value"], "{name}");
            if counter["status"] == "ok" && !["resident-bytes", "rss"].contains(&&**name) {
                assert_eq!(area, counter["value"].as_u64(), "{name}");
            }
        }
    }
}

#[test]
fn new_threads_and_children_with_no_sample_keep_their_regions() {
    let lab = Lab::new();
    let mut job = lab.run(&format!("-F 0 -- {}", linked_host("regions.c")));
    lab.start("");
    job.have_all_done(&["threads 2", "killed-child"]);
    assert_eq!(lab.stop().region("outer")["calls"], 9);
    for seen in ["perfetto", "firefox"].into_iter().filter_map(|format| read(&lab, format, "")) {
        assert_eq!(slices(&seen, "outer").len(), 9);
    }
}

#[test]
fn a_window_of_whole_cpus_with_no_sample_is_on_the_time_line() {
    if !have_root() {
        return;
    }
    let (_turn, lab) = (crate::per_cpu::take_turn(), Lab::of(0));
    let _job = lab.worker("");
    let windows = [lab.window("record --json -a -F 0 -l first --for 10ms")];
    for seen in ["perfetto", "firefox"].into_iter().filter_map(|format| read(&lab, format, "")) {
        assert_windows_are_slices(&seen, &windows);
    }
}

#[test]
fn perfetto_keeps_windows_apart_that_overlap() {
    let (lab, other) = (Lab::new(), Lab::new());
    let _jobs = [lab.worker("-o both"), other.worker(&format!("-o {}", lab.path("both").display()))];
    lab.start("-l first");
    other.start("-l second");
    let windows = [lab.stop(), other.stop()];
    read(&lab, "perfetto", "").inspect(|seen| assert_windows_are_slices(seen, &windows));
}

#[test]
fn the_same_pid_on_two_hosts_stays_two_processes() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    for node in ["n1", "n2"] {
        let record = format!("hostname {node}; perftap record -o {node} -- {}", host("worker"));
        lab.sh(&format!("echo split 100 | unshare --uts --pid --fork --mount-proc sh -c '{record}'"));
        lab.sh(&format!("cp -rT {node} '{}'", lab.output().display()));
    }
    let windows = lab.report();
    let [first, second] = windows[0].list("processes") else { panic!("{}", windows[0]["processes"]) };
    assert!(first["pid"] == second["pid"] && first["host"] != second["host"]);
    for seen in ["perfetto", "firefox"].into_iter().filter_map(|format| read(&lab, format, "")) {
        assert_samples(&seen, &windows);
        assert_eq!(seen["threads"], json!(["worker", "worker"]));
    }
}

#[test]
fn speedscope_reads_the_folded_stacks() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "folded", "") else { return };
    assert_samples(&seen, &windows);
    assert_eq!(seen["threads"], json!(["job"]));
}

#[test]
fn csv_has_the_values_of_the_report_and_none_for_what_was_not_measured() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "csv", "") else { return };
    assert_samples(&seen, &windows);
    let rows = |window: &Window, kind: &str, measure: &str| -> Vec<Value> {
        let wanted = [("window", &*window["index"].to_string()), ("kind", kind), ("measure", measure)]
            .map(|(column, text)| (column, text.to_owned()));
        let rows = seen["rows"].as_array().unwrap().iter();
        rows.filter(|row| wanted.iter().all(|(column, text)| row[column] == *text)).cloned().collect()
    };
    let value = |row: &Value| row["value"].as_str().unwrap().parse::<u64>().ok();
    for window in &windows {
        for (name, counter) in window["counters"].as_object().unwrap() {
            let row = &rows(window, "window", name)[0];
            assert_eq!(value(row), counter["value"].as_u64(), "{name}");
            assert_says(row["note"].as_str().unwrap(), counter["why"].as_str().as_slice());
        }
    }
    for kind in ["window", "process", "thread"] {
        let samples = |window| rows(window, kind, "samples").iter().map(value).sum::<Option<u64>>();
        assert_eq!([&windows[0], &windows[2]].map(samples), [Some(windows[0].samples()), None], "{kind}");
    }
    let calls: Vec<_> =
        rows(&windows[0], "region", "calls").iter().map(|row| json!([row["where"], row["value"]])).collect();
    assert_eq!(json!(calls), json!([["outer", "6"], ["outer/inner", "12"], ["outer/inner/leaf", "12"]]));
}

#[test]
fn json_is_the_report_with_every_stack() {
    let (lab, windows) = three_windows();
    let Some(seen) = read(&lab, "json", "") else { return };
    assert_samples(&seen, &windows);
    assert_eq!(Window::all(&seen["report"]), windows);
}

#[test]
fn a_window_and_a_filter_choose_the_samples_that_they_do_in_a_report() {
    let (lab, windows) = three_windows();
    let options = "-w second --region solve";
    let chosen = [lab.window(&format!("report --json {options}"))];
    assert!((1..windows[1].samples()).contains(&chosen[0].samples()));
    for format in FORMATS {
        let Some(seen) = read(&lab, format, options) else { continue };
        assert_samples(&seen, &chosen);
        assert!(format == "folded" || seen.to_string().contains("region solve"), "{format} hides its filter");
    }
    lab.fails("perftap export --format csv -w third", 1, &["no window \"third\""]);
    lab.fails("perftap export --format csv --thread nobody", 1, &["no thread nobody"]);
}

#[test]
fn a_window_of_counters_only_exports_what_it_has() {
    let lab = Lab::new();
    lab.sh(&format!("echo touch 100 | perftap record -F 0 -- {}", host("worker")));
    for format in FORMATS {
        let said = lab.sh(&format!("perftap export --format {format} -o empty")).err;
        assert_eq!(said.contains("no samples"), ["folded", "pprof", "firefox"].contains(&format), "{format}");
        if format == "folded" {
            assert_eq!(fs::read(lab.path("empty")).unwrap(), b"");
        } else if let Some(seen) = read(&lab, format, "") {
            assert_eq!(sum(&seen["self"]), 0);
        }
    }
}

#[test]
fn blocked_time_is_exported_in_place_of_samples() {
    if !have_root() {
        return;
    }
    let lab = Lab::of(0);
    let mut job = lab.worker("");
    lab.start("");
    lab.stop();
    assert_says(&lab.sh("perftap export --format folded --off-cpu").err, &["need a window with --off-cpu"]);
    lab.fails("perftap export --format firefox --off-cpu", 2, &["folded or pprof"]);
    lab.start("--off-cpu");
    job.have_done("nap 200");
    let window = lab.stop();
    let reported = window.list("blocked_in").iter().find(|function| function["name"] == "usleep").unwrap();
    assert!(reported["blocked_ns"].as_u64() > Some(10_000_000));
    for (format, options, field) in [
        ("pprof", "", "times"),
        ("pprof", "-sample_index=blocked -unit=ns", "blocked_ns"),
        ("folded", "", "blocked_ns"),
    ] {
        let Some(seen) = read_with(&lab, format, "--off-cpu", options) else { continue };
        assert_eq!(seen["total"]["usleep"], reported[field], "{format} {options}");
    }
}

#[test]
fn odd_names_stay_plain_text_where_they_could_do_harm_and_survive_elsewhere() {
    if !have_program("objcopy") {
        return;
    }
    let lab = Lab::new();
    let name = ODD;
    fs::write(lab.path("name"), name).unwrap();
    lab.sh(&format!(
        r#"name=$(cat name); objcopy --strip-debug --redefine-sym "renamed=$name" {} job
           perftap record --label "$name" -- ./job "$name""#,
        linked_host("odd_names.c")
    ));
    let samples = lab.report()[0].function(name, "self");
    assert!(samples > 20);
    let (title, escaped) = (format!("window 1: {name}"), r#"=<b>"a;\n\u{1b}[1m,'"#);
    lab.sh("perftap export --format openmetrics -o odd.prom");
    let gauges = read_gauges(&lab, "odd.prom");
    let quoted = escaped.replace('\\', "\\\\").replace('"', "\\\"");
    for series in ["window_info{label", "region_calls{region", "function_self_ratio{function"] {
        assert!(gauges.keys().any(|name| name.starts_with(&format!("{series}=\"{quoted}\""))), "{gauges:?}");
    }
    for format in FORMATS {
        let Some(seen) = read(&lab, format, "") else { continue };
        let shown = match format {
            "folded" => escaped.replace(';', ":"),
            "csv" => format!("'{escaped}"),
            _ => name.into(),
        };
        assert_eq!(seen["self"][&shown], samples, "{format}: {}", seen["self"]);
        let has_thread = || seen["threads"].as_array().unwrap().contains(&json!(shown));
        match format {
            "firefox" | "perfetto" => {
                assert!(has_thread(), "{format}: {}", seen["threads"]);
                assert_eq!([name, &title].map(|name| slices(&seen, name).len()), [1, 1], "{format}");
            }
            "folded" => assert!(has_thread()),
            "csv" => {
                let rows = seen["rows"].as_array().unwrap();
                for kind in ["function", "region", "process", "thread"] {
                    assert!(rows.iter().any(|row| row["kind"] == kind && row["name"] == shown), "{kind}");
                }
                assert!(rows.iter().all(|row| row["label"] == shown));
                let mut cells = rows.iter().flat_map(|row| row.as_object().unwrap().values());
                assert!(!cells.any(|cell| cell.as_str().unwrap().starts_with(['=', '+', '-', '@'])));
            }
            "pprof" => assert_says(
                &lab.sh("go tool pprof -tags export.pprof").out.replace(name, "ODD"),
                &["label: ", "thread: ", "ODD"],
            ),
            _ => assert_eq!(seen["report"]["windows"][0]["label"], name),
        }
    }
    for format in ["folded", "csv", "json", "firefox"] {
        let text = lab.sh(&format!("perftap export --format {format}")).out;
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{format}");
    }
}

#[test]
fn goes_to_pipes_and_files_and_never_garbles_a_terminal() {
    let (lab, _) = three_windows();
    for format in FORMATS {
        let export = format!("perftap export -w 1 --format {format}");
        lab.sh(&format!("{export} -o file && {export} | cmp - file"));
        lab.fails(&format!("{export} -o /dev/full"), 1, &["cannot write /dev/full"]);
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let child = lab.shell(&export).stdout(writer).stderr(std::process::Stdio::piped()).spawn().unwrap();
        let ran = Ran::wait_for(child, COMMAND_TIMEOUT);
        assert_eq!((ran.status, &*ran.err), (0, ""), "{format}");
        if have_program("script") {
            let ran = lab.try_to(&format!("script -qec '{export}' /dev/null"));
            let is_binary = ["pprof", "perfetto"].contains(&format);
            assert_eq!(
                (ran.status, ran.out.contains("name a file with -o")),
                (2 * i32::from(is_binary), is_binary)
            );
        }
    }
}

#[test]
fn these_tests_know_every_format() {
    let refusal = Lab::new().try_to("perftap export --format unknown").err;
    let (_, listed) = refusal.split_once("[possible values: ").unwrap();
    let mut offered: Vec<&str> = listed.split(']').next().unwrap().split(", ").collect();
    // That format has no stacks, so it has tests of its own.
    let mut tested = [&FORMATS[..], &["openmetrics"]].concat();
    offered.sort_unstable();
    tested.sort_unstable();
    assert_eq!(offered, tested, "add the new format to FORMATS");
}

/// Returns the value of each series in a file of the format `openmetrics`, which promtool must accept. A series is
/// named without the prefix and the label that all have.
pub fn read_gauges(lab: &Lab, file: &str) -> BTreeMap<String, f64> {
    let text = fs::read_to_string(lab.path(file)).unwrap();
    if have_program("promtool") {
        assert_eq!(lab.sh(&format!("promtool check metrics < {file} 2>&1")).out, "");
    }
    assert!(text.ends_with("\n# EOF\n"));
    let mut gauges = BTreeMap::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        // A timestamp would come after the value, and fail to parse here.
        let (series, value) = line.strip_prefix("perftap_").unwrap().rsplit_once("} ").unwrap();
        let (family, labels) = series.split_once("{session=\"").unwrap();
        let name = match labels.split_once("\",") {
            Some((_, others)) => format!("{family}{{{others}}}"),
            None => family.into(),
        };
        assert_eq!(gauges.insert(name, value.parse().unwrap()), None, "{line} is there twice");
    }
    gauges
}

#[test]
fn prometheus_gets_the_figures_of_the_report_and_nothing_that_was_not_measured() {
    let (lab, windows) = three_windows();
    let gauges_of = |options: &str| {
        lab.sh(&format!("perftap export --format openmetrics {options} -o job.prom"));
        read_gauges(&lab, "job.prom")
    };
    let (gauges, window) = (gauges_of("-w first"), &windows[0]);
    assert_eq!(
        [gauges["window_number"], gauges["window_complete"], gauges[r#"window_info{label="first"}"#]],
        [1.0; 3]
    );
    assert_eq!(gauges["window_duration_seconds"], window["duration_ns"].as_f64().unwrap() / 1e9);
    for (name, counter) in window["counters"].as_object().unwrap() {
        let (family, divisor) = match counter["unit"].as_str() {
            _ if ["rss", "resident-bytes"].contains(&&**name) => ("memory_bytes", 1.0),
            Some("ns") => ("time_seconds", 1e9),
            Some(_) => ("io_bytes", 1.0),
            None => ("events", 1.0),
        };
        let exported = gauges.get(&format!("{family}{{counter=\"{name}\"}}"));
        assert_eq!(exported.copied(), counter["value"].as_f64().map(|value| value / divisor), "{name}");
    }
    assert_eq!(gauges[r#"metric{metric="cpus"}"#], window["metrics"]["cpus"].as_f64().unwrap());
    assert_eq!(gauges[r#"region_calls{region="outer/inner/leaf"}"#], 12.0);
    let faults = &window.region("outer")["counters"]["page-faults"]["value"];
    assert_eq!(gauges[r#"region_events{region="outer",counter="page-faults"}"#], faults.as_f64().unwrap());

    let heavy = windows[1].function("heavy", "self_with_inlined") as f64 / windows[1].samples() as f64;
    let self_share = r#"function_self_ratio{function="heavy",module="job"}"#;
    assert_eq!(gauges_of("-w 2")[self_share], heavy);
    assert!(gauges_of("-w 2 --region solve")[self_share] > 0.95);

    // The latest window has no samples.
    assert_says(&lab.sh("perftap export --format openmetrics").err, &["holds one window", "window 3"]);
    let gauges = gauges_of("");
    assert_eq!(gauges["window_number"], 3.0);
    assert!(!gauges.keys().any(|name| name.contains("samples") || name.contains("function")), "{gauges:?}");
}

/// The exports are compared with the JSON exactly. Without its feature `float_roundtrip`, serde_json misreads this.
#[test]
fn these_tests_read_a_number_in_json_to_its_last_bit() {
    assert_eq!(serde_json::from_str::<f64>("0.9280649348569401").unwrap(), 0.9280649348569401);
}

#[test]
fn the_collectors_file_is_public_and_is_replaced_in_one_step() {
    let (lab, _) = three_windows();
    let export = "perftap export --format openmetrics";
    let modes = lab.sh(&format!(
        "umask 022; {export} -w 1 -o collector/ && ln collector/*.prom before && ln -s collector/*.prom link &&
         {export} -w 2 -o link && stat -c '%a %n' collector/* link && ls -A collector | wc -l"
    ));
    assert_eq!(modes.out, format!("644 collector/perftap-{}.prom\n777 link\n1\n", lab.session));
    assert_eq!(["before", "link"].map(|file| read_gauges(&lab, file)["window_number"]), [1.0, 2.0]);
    lab.sh(&format!("{export} -w 2 -o /dev/stdout | cmp - link"));
    lab.fails(&format!("{export} -o /dev/full"), 1, &["cannot write /dev/full"]);
    lab.fails(&format!("{export} -o missing/job.prom"), 1, &["cannot write in the directory missing"]);
}

#[test]
fn promtool_accepts_every_golden_window() {
    let lab = Lab::own();
    let mut families = std::collections::BTreeSet::new();
    for entry in fs::read_dir(repository().join("tests/golden")).unwrap() {
        let recording = entry.unwrap().path();
        if recording.is_dir() {
            let export = "perftap export copy --format openmetrics -o '{window}.prom'";
            for file in
                lab.sh(&format!("rm -rf copy; cp -r '{}' copy; {export}", recording.display())).out.lines()
            {
                let series = read_gauges(&lab, file).into_keys();
                families.extend(series.map(|name| name.split('{').next().unwrap().to_owned()));
            }
        }
    }
    for family in ["gpu_traced_seconds", "gpu_kernel_seconds", "script_function_self_ratio", "region_calls"] {
        assert!(families.contains(family), "{family} is not among {families:?}");
    }
}
