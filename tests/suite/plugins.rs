//! Output plugins, and following a recording as it is written.

use nix::sys::signal::Signal;
use perftap_tests::*;
use serde_json::{Value, json};

const C: &str = "cc -std=c99";

/// Builds `plugin.so` in the lab, as strictly as a user might.
fn build(lab: &Lab, compiler: &str, source: &str) {
    let flags = "-pedantic -Wall -Wextra -Werror -fvisibility=hidden -shared -fPIC";
    lab.sh(&format!("{compiler} {flags} -I $(perftap lib-path --include-dir) {source} -o plugin.so"));
}

/// A lab with `tests/hosts/tracer.c` for its plugin.
fn with_tracer() -> Lab {
    let lab = Lab::new();
    build(&lab, C, &staged("tracer.c"));
    lab
}

fn record(lab: &Lab, options: &str, work: &str) {
    lab.sh(&format!("printf '{work}' | perftap record {options} -- {}", linked_host("regions.c")));
}

fn parse(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn of_kind<'a>(lines: &'a [Value], kind: &str) -> Vec<&'a Value> {
    lines.iter().filter(|line| line["kind"] == kind).collect()
}

/// `export --follow` with the tracer, and what that has printed so far.
struct Follower {
    job: Job,
    lines: Vec<Value>,
}

impl Follower {
    fn start(lab: &Lab) -> Self {
        let mut job = lab.spawn("exec perftap export --plugin plugin.so --follow");
        job.expect(r#"{"call": "initialize"}"#);
        Self { job, lines: Vec::new() }
    }

    fn wait_for(&mut self, kind: &str, window: u32) -> Value {
        let began = std::time::Instant::now();
        while began.elapsed() < CONDITION_TIMEOUT {
            self.lines.extend(parse(&self.job.line()));
            if let Some(line) =
                self.lines.last().filter(|line| line["kind"] == kind && line["window"] == window)
            {
                return line.clone();
            }
        }
        panic!("gave up waiting for a record of kind {kind} in window {window}");
    }

    /// Waits for the export to succeed, and asserts that `finalize` was the plugin's last call.
    fn finish(mut self) -> Vec<Value> {
        let ran = self.job.finish();
        assert_eq!((ran.status, &*ran.err), (0, ""));
        self.lines.extend(parse(&ran.out));
        assert_eq!(self.lines.pop(), Some(json!({"call": "finalize"})));
        self.lines
    }
}

/// Asserts that each record comes exactly once, and between its window's beginning and end.
#[track_caller]
fn assert_as_an_export_afterwards(lab: &Lab, followed: &[Value]) {
    let sorted = |lines: &[Value]| {
        let mut records: Vec<String> =
            lines.iter().filter(|line| line["call"].is_null()).map(Value::to_string).collect();
        records.sort();
        records
    };
    let mut open = None;
    for record in followed.iter().filter(|line| line["call"].is_null()) {
        assert_eq!(open, Some(&record["window"]).filter(|_| record["kind"] != "begin"));
        open = Some(&record["window"]).filter(|_| record["kind"] != "end");
    }
    let (followed, afterwards) =
        (sorted(followed), sorted(&parse(&lab.sh("perftap export --plugin plugin.so").out)));
    assert_eq!(followed.iter().zip(&afterwards).find(|(one, other)| one != other), None);
    assert_eq!(followed.len(), afterwards.len());
}

#[test]
fn the_example_has_the_totals_of_the_report_built_as_c_or_as_cpp() {
    let lab = Lab::new();
    std::fs::copy(repository().join("examples/c/plugin.c"), lab.path("plugin.c")).unwrap();
    record(&lab, "", "split 200");
    record(&lab, "-F 0", "work 100");
    let windows = lab.report();
    for compiler in [C, "c++ -std=c++11 -x c++"] {
        build(&lab, compiler, "plugin.c");
        let out = lab.sh("perftap export --plugin plugin.so -o lines && cat lines").out;
        assert_eq!(out, lab.sh("perftap export --plugin ./plugin.so").out);
        assert_eq!(out.lines().count(), 2);
        for (line, window) in out.lines().zip(&windows) {
            let counters = window["counters"]
                .as_object()
                .unwrap()
                .iter()
                .map(|(name, counter)| (&**name, &counter["value"]));
            let samples = Some(("samples", &window["samples"]["count"])).filter(|_| window.samples() > 0);
            let all = counters.chain(samples).chain([("window", &window["index"])]);
            let mut reported: Vec<String> = all
                .filter(|(_, value)| !value.is_null())
                .map(|(name, value)| format!("{name}={value}"))
                .collect();
            let mut printed: Vec<&str> = line.split(' ').collect();
            reported.sort();
            printed.sort_unstable();
            assert_eq!(printed, reported);
        }
    }
}

#[test]
fn every_kind_of_record_agrees_with_the_report() {
    let lab = with_tracer();
    // The window has more samples than a batch holds.
    record(&lab, "-F 4999 --label '\"é;\n='", "nest\\nsplit 400");
    let window = &lab.report()[0];
    let lines = parse(&lab.sh("perftap export --plugin plugin.so").out);
    let (begin, end) = (of_kind(&lines, "begin")[0], of_kind(&lines, "end")[0]);
    assert_eq!([&begin["name"], &begin["time"]], [&json!("\"é;\n="), &window["start_unix_ns"]]);
    assert_eq!([&end["value"], &end["duration"]], [&json!(1), &window["duration_ns"]]);

    let (samples, process) = (of_kind(&lines, "sample"), &window["processes"][0]);
    assert_eq!(samples.len() as u64, window.samples());
    let heavy: Vec<_> = samples.iter().filter(|sample| sample["frames"][0] == "heavy").collect();
    assert_eq!(heavy.len() as u64, window.function("heavy", "self"));
    assert_eq!(
        json!(["host", "pid", "tid", "rank", "name", "value"].map(|field| &heavy[0][field])),
        json!([process["host"], process["pid"], process["pid"], -1, "regions", 1])
    );
    let counters = of_kind(&lines, "counter");
    assert_eq!(counters.len(), window["counters"].as_object().unwrap().len());
    for counter in counters {
        let value = counter["value"].as_u64().filter(|_| counter["why"].is_null());
        assert_eq!(value, window["counters"][counter["name"].as_str().unwrap()]["value"].as_u64());
    }
    let faults = of_kind(&lines, "interval").into_iter().filter(|interval| interval["name"] == "page-faults");
    assert_eq!(
        faults.map(|interval| interval["value"].as_u64().unwrap()).sum::<u64>(),
        window.count("page-faults")
    );
    let leaf = of_kind(&lines, "region").into_iter().find(|region| region["name"] == "leaf").unwrap();
    assert_eq!(
        json!([leaf["frames"], leaf["value"], leaf["duration"]]),
        json!([["leaf", "inner", "outer"], 6, window.region("outer/inner/leaf")["wall_ns"]])
    );
    let warnings: Vec<_> = of_kind(&lines, "warning").iter().map(|warning| &warning["why"]).collect();
    assert_eq!(json!(warnings), window["warnings"]);
}

#[test]
fn an_unfit_plugin_is_refused_with_what_it_lacks() {
    let lab = Lab::new();
    record(&lab, "", "work 1");
    let export = "perftap export --plugin plugin.so";
    lab.fails(export, 1, &["cannot load the plugin plugin.so", "No such file"]);
    lab.fails(&format!("echo text > plugin.so; {export}"), 1, &["cannot load the plugin plugin.so"]);
    for (flag, phrase) in [
        ("-DLACKS_FINALIZE", "has no function perftap_plugin_finalize"),
        ("-DNEEDS_MORE", "from_another_library"),
        ("-DMAJOR=2", "refuses version 1.0"),
    ] {
        build(&lab, &format!("{C} {flag}"), &staged("tracer.c"));
        assert_eq!(lab.fails(export, 1, &["plugin.so", phrase]).out, "");
    }
}

#[test]
fn an_error_names_its_call_and_only_finalize_comes_after_it() {
    let lab = with_tracer();
    record(&lab, "", "work 1");
    for follow in ["", "--follow"] {
        for (call, last) in [
            ("initialize", &["initialize"][..]),
            ("write_record", &["initialize", "write_record", "finalize"]),
            ("write_records", &["initialize", "write_record", "write_records", "finalize"]),
            ("finalize", &["write_records", "write_record", "finalize"]),
        ] {
            let phrase = format!("perftap_plugin_{call} of the plugin plugin.so has failed with 42");
            let ran =
                lab.fails(&format!("FAIL={call} perftap export --plugin plugin.so {follow}"), 1, &[&phrase]);
            let lines = parse(&ran.out);
            let calls: Vec<&str> = lines.iter().filter_map(|line| line["call"].as_str()).collect();
            assert!(calls.ends_with(last), "{calls:?}");
        }
    }
}

#[test]
fn a_follower_is_fed_while_windows_are_open_and_ends_with_the_session() {
    let lab = with_tracer();
    record(&lab, "", "nest");
    let mut job = lab.worker("");
    let mut follower = Follower::start(&lab);
    follower.wait_for("end", 1);
    for window in [2, 3] {
        lab.start("");
        job.have_done("split 300");
        follower.wait_for("sample", window);
        follower.wait_for("interval", window);
        // A new program writes a second file.
        assert_eq!(job.ask(&format!("exec {}", host("worker"))), "ready");
        job.have_done("split 100");
        if window == 2 {
            lab.stop();
            assert_eq!(follower.wait_for("end", window)["value"], 1);
        }
    }
    job.finish();
    assert_as_an_export_afterwards(&lab, &follower.finish());
}

#[test]
fn a_follower_misses_nothing_of_windows_that_open_themselves_in_several_jobs() {
    let lab = with_tracer();
    let mut jobs = [lab.worker(""), lab.worker("")];
    jobs[0].have_done("spin 1");
    let mut follower = Follower::start(&lab);
    lab.start("--every 400ms --for 300ms --count 4");
    follower.wait_for("end", 4);
    lab.start("--last 2s");
    jobs[1].have_done("split 100");
    lab.sh("perftap snapshot");
    follower.wait_for("end", 5);
    lab.sh("perftap exit");
    assert_as_an_export_afterwards(&lab, &follower.finish());
}

#[test]
fn ctrl_c_ends_a_follower_with_what_there_is_and_leaves_the_window_open() {
    let lab = with_tracer();
    let mut job = lab.worker("");
    lab.start("");
    job.have_done("split 50");
    for interruption in [Signal::SIGINT, Signal::SIGTERM] {
        let mut follower = Follower::start(&lab);
        follower.wait_for("sample", 1);
        signal(follower.job.pid, interruption);
        assert_eq!(follower.wait_for("end", 1)["value"], 0);
        follower.finish();
    }
    lab.stop().assert_complete();
}

#[test]
fn a_follower_is_told_of_a_job_that_is_killed_and_a_window_that_is_removed() {
    let lab = with_tracer();
    let mut job = lab.worker("");
    let mut follower = Follower::start(&lab);
    lab.start("");
    follower.wait_for("begin", 1);
    std::fs::rename(lab.output().join("window-0001"), lab.path("elsewhere")).unwrap();
    assert_says(follower.wait_for("warning", 1)["why"].as_str().unwrap(), &["removed"]);
    lab.try_to("perftap stop");
    lab.start("");
    follower.wait_for("interval", 2);
    job.kill();
    let lines = follower.finish();
    let ends: Vec<_> = of_kind(&lines, "end").iter().map(|end| [&end["window"], &end["value"]]).collect();
    assert_eq!(json!(ends), json!([[1, 0], [2, 0]]));
}

#[test]
fn following_says_what_it_needs() {
    let lab = with_tracer();
    assert_eq!(
        lab.fails("perftap export nowhere --plugin plugin.so --follow", 1, &["no recording at nowhere"]).out,
        ""
    );
    lab.fails("perftap export --follow", 2, &["required", "--format"]);
    lab.fails("perftap export --plugin plugin.so --follow --region step", 2, &["every sample"]);
}
