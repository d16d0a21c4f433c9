//! Every view of a window gives the right figure, or none.

use std::fs;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{
    Begin, Counter, Counts, Frame, Reading, Row, Scope, Source, ThreadEntry, Unit,
};
use perftap_common::recording::{WindowNumber, frame};
use perftap_tests::*;
use serde_json::{Value, json};

use crate::script_views::made_up::{plain_begin, write_file};

const MS: u64 = 1_000_000;

/// Returns the words of the first line that has `word` among them.
#[track_caller]
fn line_with<'a>(text: &'a str, word: &str) -> Vec<&'a str> {
    let mut lines = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    lines.find(|words| words.contains(&word)).unwrap_or_else(|| panic!("no {word} in:\n{text}"))
}

/// Returns the `name`, `value` and `note` of the rows of that kind and measure. No name here has a comma.
fn csv_rows(lab: &Lab, options: &str, kind: &str, measure: &str) -> Vec<[String; 3]> {
    let text = lab.sh(&format!("perftap export --format csv {options}")).out;
    let rows = text.lines().map(|line| line.splitn(9, ',').collect::<Vec<_>>());
    rows.filter(|row| row[2] == kind && row[5] == measure)
        .map(|row| [3, 6, 8].map(|at| row[at].into()))
        .collect()
}

/// Returns the data that the page of `perftap report OPTIONS` shows of its first window.
fn page_data(lab: &Lab, options: &str) -> Value {
    let page = lab.sh(&format!("perftap report --html - {options}")).out;
    let (_, rest) = page.split_once(r#"id="data">"#).unwrap();
    serde_json::from_str::<Value>(rest.split_once("</script>").unwrap().0).unwrap()["windows"][0].clone()
}

/// Returns the label and the amounts of each row of one of that window's tables.
fn page_rows(lab: &Lab, id: &str) -> Vec<(Value, Vec<u64>)> {
    let data = page_data(lab, "");
    let table = data["tables"].as_array().unwrap().iter().find(|table| table["id"] == id).unwrap();
    let sums = |row: &Value| row["amounts"].as_array().unwrap().iter().map(crate::page::sum_steps).collect();
    table["rows"].as_array().unwrap().iter().map(|row| (row["label"].clone(), sums(row))).collect()
}

/// Calls a method of the Python package's `Recording`. The package's source is enough, since reading needs no library.
fn python_rows(lab: &Lab, method: &str, options: &str) -> Option<Value> {
    have_program("python3").then(|| {
        let package = lab.path("reader");
        fs::create_dir_all(&package).unwrap();
        for entry in fs::read_dir(repository().join("agent/python/perftap")).unwrap().flatten() {
            let name = entry.file_name().into_string().unwrap();
            if name.ends_with(".py") && name != "__init__.py" {
                fs::copy(entry.path(), package.join(name)).unwrap();
            }
        }
        let script = format!(
            "import json, sys\nfrom reader._recording import Recording\n\
             print(json.dumps(Recording(json.load(sys.stdin)).{method}()))"
        );
        fs::write(lab.path("rows.py"), script).unwrap();
        lab.json(&format!("perftap report --json {options} | python3 rows.py"))
    })
}

/// Writes a window of an ordinary user on a CPU of 1 GHz, since few test machines have a PMU.
fn write_window(lab: &Lab, number: u32, user_ns: u64, system_ns: u64) {
    let (pid, window) = (Pid(41), WindowNumber(number));
    let in_ticks = |ns: u64| ns / (10 * MS) * (10 * MS);
    let counts = [
        ("task-clock", Unit::Nanoseconds, Source::Perf, user_ns + system_ns),
        ("cycles", Unit::Events, Source::PerfUserOnly, user_ns),
        ("user-time", Unit::Nanoseconds, Source::Procfs, in_ticks(user_ns)),
        ("system-time", Unit::Nanoseconds, Source::Procfs, in_ticks(system_ns)),
    ];
    let begin = Begin {
        counters: counts
            .map(|(name, unit, source, _)| Counter { name: name.into(), unit, source: Ok(source) })
            .into(),
        ..plain_begin(window, pid)
    };
    let row = |(counter, value)| Row { scope: Scope::Process(pid), counter, reading: Reading::exact(value) };
    let rows = (0..).zip(counts.map(|(.., value)| value)).map(row).collect();
    let threads = vec![ThreadEntry { pid, tid: Tid(41), name: "job".into() }];
    let frames = [
        Frame::Profile(frame::Profile { threads, ..Default::default() }),
        Frame::Counts(Counts { elapsed_ns: user_ns + system_ns, rows, ..Counts::default() }),
    ];
    write_file(lab, begin, frames);
}

#[test]
fn ghz_is_right_to_its_margin_or_has_no_value() {
    let lab = Lab::new();
    let times = [(13_400_000, 0), (139 * MS, 0), (5_009 * MS, 1_001 * MS), (39 * MS, 19 * MS), (4 * MS, 0)];
    for (number, (user_ns, system_ns)) in (1..).zip(times) {
        write_window(&lab, number, user_ns, system_ns);
    }
    let ghz: Vec<Value> = lab.report().iter().map(|window| window["metrics"]["ghz"].clone()).collect();
    assert_eq!(json!(ghz), json!([null, 1.0, 1.0, null, null]));
    assert_eq!(lab.report()[1]["metric_margins"], json!({"ghz": 0.09}));

    assert_says(
        &lab.sh("perftap report -w 1").out,
        &["ghz no value", "too few of /proc's 10 ms ticks for ghz"],
    );
    assert_says(&lab.sh("perftap report -w 2").out, &["ghz 1.00 ±0.09"]);
    assert_says(
        &lab.sh("perftap report").out,
        &["ghz - ~1.00 ~1.00 - -", "user-time 10 ms 130 ms 5.00 s 30 ms <10 ms"],
    );
    assert_says(&lab.sh("perftap diff 2 3").out, &["ghz ~1.00 ~1.00 unclear"]);
    lab.fails("perftap diff 1 2 --fail-if 'b.ghz < a.ghz'", 1, &["cannot judge", "a.ghz rests on too few"]);
    assert_eq!(
        csv_rows(&lab, "", "window", "ghz")[..2],
        [["made-up", "", "too few ticks"], ["made-up", "1", "margin 0.09"]]
    );
    let windows = perftap::Recording::open(lab.output()).unwrap().windows;
    assert_eq!((windows[0].metrics["ghz"], windows[1].metric_margins["ghz"]), (None, 0.09));
    if let Some(rows) = python_rows(&lab, "windows", "") {
        assert_eq!(json!([rows[0]["ghz"], rows[1]["ghz"], rows[1]["ghz_margin"]]), json!([null, 1.0, 0.09]));
    }
}

#[test]
fn the_kernels_share_and_changes_of_ticks_are_given_only_where_they_are_known() {
    let lab = Lab::new();
    for (number, (user_ms, system_ms)) in (1..).zip([(19, 11), (21, 9), (6_600, 5_200), (11_000, 800)]) {
        write_window(&lab, number, user_ms * MS, system_ms * MS);
    }
    let windows = lab.report();
    assert_says(&windows[0].warnings(), &["kernel time is left out"]);
    assert_says(&windows[2].warnings(), &["kernel time (about 44% of the CPU time)"]);
    assert_eq!(line_with(&lab.sh("perftap diff 1 2").out, "user-time").last(), Some(&"unclear"));
    assert!(lab.json("perftap diff 1 2 --json")["counters"]["user-time"]["ratio"].is_null());
    assert_says(&lab.sh("perftap diff 3 4").out, &["user-time ~560 ms/s ~932 ms/s ~+67%"]);
}

#[test]
fn a_formula_over_real_ticks_has_a_margin_that_covers_the_truth() {
    each_user(|lab| {
        let mut job = lab.worker("-F 0");
        let metrics =
            "--metric 'ms = (user-time + system-time) / 1e6' --metric 'per = task-clock / user-time'";
        let mut measure = |work: &str| {
            lab.start(metrics);
            job.have_done(work);
            lab.stop()
        };
        let (idle, busy) = (measure("touch 1"), measure("split 150"));
        assert!(idle["metrics"]["per"].is_null(), "{}", idle["metrics"]);
        assert_eq!(busy["metric_margins"]["ms"], 20.0);
        // The job overshoots by up to a round of its loop.
        assert!((130.0..=200.0).contains(&busy["metrics"]["ms"].as_f64().unwrap()), "{}", busy["metrics"]);
        assert!(
            busy["metric_margins"]["cpus"].is_null()
                && busy["counters"]["user-time"]["resolution"] == 10 * MS
        );
        let per = busy["metrics"]["per"].to_string();
        assert!(per.len() <= "1.00".len(), "{per}");
        assert_says(&lab.sh("perftap report -w 2").out, &["±20 = (user-time + system-time)"]);
    });
}

#[test]
fn a_share_of_few_samples_has_no_decimal_and_says_how_far_off_it_can_be() {
    let lab = Lab::new();
    lab.sh(&format!("echo split 200 | perftap record -F 100 -- {}", host("worker")));
    for view in ["report", "report --by thread,module,line,cpu", "report -f heavy", "diff 1 1"] {
        let text = lab.sh(&format!("perftap {view}")).out;
        let tables = text.split("Not seen").next().unwrap();
        let shares: Vec<&str> = tables.split_whitespace().filter(|word| word.ends_with('%')).collect();
        assert!(!shares.is_empty() && shares.iter().all(|share| !share.contains('.')), "{text}");
    }
    assert_says(&lab.sh("perftap report").out, &["With so few samples, a share can be off by"]);
}

/// Rank N is launched with `options[N]`, and spends `solve_ms[N]` and then 30 ms in its two regions.
fn record_ranks(lab: &Lab, options: [&str; 4], solve_ms: [u32; 4]) -> Window {
    let phases = linked_host("phases.c");
    for (rank, (options, solve_ms)) in options.into_iter().zip(solve_ms).enumerate() {
        // A session has one setting for all its ranks, so each is recorded apart and the files are joined.
        let record =
            format!("OMPI_COMM_WORLD_RANK={rank} perftap record {options} -o r{rank} -- {phases} rank{rank}");
        lab.sh(&format!("echo {solve_ms} 30 | {record} && cp -rT r{rank} '{}'", lab.output().display()));
    }
    lab.window("report --json")
}

fn rank_samples(window: &Window) -> Vec<Option<u64>> {
    let mut processes: Vec<&Value> = window.list("processes").iter().collect();
    processes.sort_by_key(|process| process["rank"].as_u64());
    processes.into_iter().map(|process| process["samples"].as_u64()).collect()
}

/// Returns the `samples` cell of each row of `--by rank`.
fn rank_shares(lab: &Lab, filter: &str) -> Vec<String> {
    let text = lab.sh(&format!("perftap report --by rank {filter}")).out;
    let rows = text.lines().skip_while(|line| *line != "By rank").skip(2).take(4);
    rows.map(|row| row.split_whitespace().nth(2).unwrap().into()).collect()
}

#[test]
fn what_a_filter_leaves_out_is_not_zero_and_changes_no_outlier() {
    let lab = Lab::new();
    let whole = record_ranks(&lab, [""; 4], [120, 120, 500, 120]);
    assert_eq!(whole["ranks"]["outliers"][0]["rank"], 2);
    assert_eq!(whole["ranks"]["outliers"][0]["functions"][0]["name"], "solve");
    let chosen = |filter: &str| lab.window(&format!("report --json {filter}"));
    for filter in ["--rank 0", "--rank 2", "--thread rank1", "--region storing", "--cpu 0"] {
        assert_eq!(chosen(filter)["ranks"], whole["ranks"], "{filter}");
    }

    let (first, own) = (chosen("--rank 0"), rank_samples(&whole)[0]);
    assert_eq!(rank_samples(&first), [own, None, None, None]);
    assert_eq!(first["samples"]["filtered"], whole.samples() - first.samples());
    assert_eq!(first.region("rank1")["samples_status"], "filtered");
    assert_eq!(rank_shares(&lab, "--rank 0"), ["100.0%", "-", "-", "-"]);
    assert_eq!(line_with(&lab.sh("perftap report --by thread --process rank0").out, "rank1")[2], "-");
    assert!(
        csv_rows(&lab, "--rank 0", "process", "samples")
            .contains(&["rank1", "", "filtered"].map(String::from))
    );
    let heat = &page_data(&lab, "--rank 0")["heat"]["rows"][1];
    assert!(
        heat["name"] == "solve" && heat["values"][0].as_u64() > Some(0) && heat["values"][1].is_null(),
        "{heat}"
    );
    if let Some(rows) = python_rows(&lab, "threads", "--rank 0") {
        assert_eq!(rows.as_array().unwrap().iter().filter(|row| row["samples"].is_null()).count(), 3);
    }

    let storing = chosen("--region storing");
    assert!(storing.region("rank0/solving")["samples"].is_null());
    assert_eq!(storing.region("rank0/storing")["samples"], whole.region("rank0/storing")["samples"]);
}

/// Every rank uses the same CPU time, and spends what it does not need in a library that is named like MPI's.
#[test]
fn time_outside_mpi_is_compared_by_all_samples_and_only_among_sampled_ranks() {
    let lab = Lab::new();
    fs::write(lab.path("wait.c"), "void entry(volatile long rounds) { while (rounds--); }").unwrap();
    lab.sh("cc -shared -fPIC wait.c -o libmpi.so");
    for (rank, (options, work_ms)) in
        [("", 100), ("", 100), ("", 300), ("", 100), ("-F 0", 100)].iter().enumerate()
    {
        let work = format!("load ./libmpi.so\\nsplit {work_ms}\\ncall {}\\n", 310 - work_ms);
        let record =
            format!("OMPI_COMM_WORLD_RANK={rank} perftap record {options} -o r{rank} -- {}", host("worker"));
        lab.sh(&format!("printf '{work}' | {record} && cp -rT r{rank} '{}'", lab.output().display()));
    }
    let outliers = |filter: &str| lab.window(&format!("report --json {filter}"))["ranks"]["outliers"].clone();
    let whole = outliers("");
    let [slow] = &whole.as_array().unwrap()[..] else { panic!("{whole}") };
    assert!(slow["rank"] == 2 && (2.0..4.0).contains(&slow["ratio"].as_f64().unwrap()), "{slow}");
    assert_eq!(["--rank 0", "--rank 2"].map(outliers), [whole.clone(), whole]);
}

#[test]
fn a_rank_that_was_not_sampled_has_no_share_and_is_named() {
    let lab = Lab::new();
    let window = record_ranks(&lab, ["", "-F 0", "", ""], [30; 4]);
    let is_counted: Vec<bool> = rank_samples(&window).iter().map(Option::is_some).collect();
    assert_eq!(is_counted, [true, false, true, true]);
    assert_eq!(rank_shares(&lab, "")[1], "-");
    assert!(window["ranks"]["spread"]["samples"].is_null() && window.region("rank1")["samples"].is_null());
    assert_says(&window.warnings(), &["rank 1 is not sampled: sampling was turned off"]);
    assert_eq!(window["unsampled"][0]["ranks"], serde_json::json!([1]));
    assert_says(&lab.sh("perftap diff 1 1").out, &["A has processes that were not sampled"]);
    assert_eq!(
        csv_rows(&lab, "", "process", "samples").iter().filter(|row| row[1..] == ["", "off"]).count(),
        1
    );
    let recording = perftap::Recording::open(lab.output()).unwrap();
    let unsampled = recording.windows[0].processes.iter().find(|process| process.rank == Some(1)).unwrap();
    assert_eq!(unsampled.samples_status, "off");
}

#[test]
fn a_renamed_threads_samples_go_to_the_name_that_it_had() {
    each_user(|lab| {
        let mut job = lab.worker("");
        job.have_done("name loader");
        lab.start("");
        job.have_all_done(&[
            "split 200",
            "name solver",
            "tilt 100",
            "name loader",
            "split 100",
            "name solver",
        ]);
        job.have_done("tilt 1");
        let window = lab.stop();
        let under = |name: &str| lab.window(&format!("report --json --thread {name}")).samples();
        let (loader, solver) = (under("loader"), under("solver"));
        assert_near(loader, 3 * window.samples() / 4, 0.2);
        let names = json!([{"name": "loader", "samples": loader}, {"name": "solver", "samples": solver}]);
        assert_eq!(window["processes"][0]["threads"][0]["names"], names);

        let text = lab.sh("perftap report --by thread").out;
        let share = |samples: u64| format!("{:.1}%", 100.0 * samples as f64 / window.samples() as f64);
        assert_eq!(line_with(&text, "loader")[1..], ["loader", &share(loader)]);
        assert_eq!(line_with(&text, "solver")[1..], ["solver", &share(solver)]);
        assert_says(&text, &["(2 names) 100.0%"]);

        assert_says(&lab.sh("perftap report --by process").out, &["loader, solver 100.0%"]);

        let rows = csv_rows(lab, "", "thread", "samples");
        assert_eq!(rows, [["loader", &loader.to_string(), ""], ["solver", &solver.to_string(), ""]]);
        assert_eq!(page_rows(lab, "threads")[0].1[1], loader);
        for format in ["firefox", "perfetto"] {
            assert_says(&lab.sh(&format!("perftap export --format {format}")).out, &["loader, solver"]);
        }
        if let Some(rows) = python_rows(lab, "thread_names", "") {
            assert_eq!(json!([rows[0]["name"], rows[0]["samples"]]), json!(["loader", loader]));
        }
    });
}

/// Both programs spend a good part of their time in `fibonacci`, which calls no other function of theirs.
fn assert_views_agree_on_fibonacci(lab: &Lab, file: &str) {
    let window = lab.sample("", 400);
    let scripts = window.list("script_functions");
    let named: Vec<&Value> = scripts.iter().filter(|script| script["name"] == "fibonacci").collect();
    let [fibonacci] = named[..] else { panic!("{named:?} of {scripts:?}") };
    let (own, share) = (fibonacci["self"].as_u64().unwrap(), fibonacci["self_share"].as_f64().unwrap());
    assert!(share > 0.05 && fibonacci["total"] == own && fibonacci["file"] == staged(file), "{fibonacci}");
    let sum = |list: &[Value]| list.iter().map(|function| function["self"].as_u64().unwrap()).sum::<u64>();
    assert!(sum(scripts) <= window.samples() && sum(window.list("functions")) == window.samples());

    let summary = lab.sh("perftap report").out;
    let (_, table) = summary.split_once("Hottest script functions").unwrap_or_else(|| panic!("{summary}"));
    let row = table.lines().find(|line| line.contains("fibonacci")).unwrap();
    assert_says(row, &[&format!("{:.1}%", 100.0 * own as f64 / window.samples() as f64)]);

    let rows = csv_rows(lab, "", "script function", "self");
    assert!(rows.iter().any(|row| row[..2] == ["fibonacci", &own.to_string()]), "{rows:?}");
    assert!(page_rows(lab, "scripts").contains(&("fibonacci".into(), vec![own, own])));
    let diff = lab.json("perftap diff 1 1 --json");
    let shift = diff["functions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|shift| shift["name"] == fibonacci["symbol"])
        .unwrap();
    assert!(shift["script"] == true && (shift["share_a"].as_f64().unwrap() - share).abs() < 1e-9, "{shift}");
    let recording = perftap::Recording::open(lab.output()).unwrap();
    let functions = &recording.windows[0].script_functions;
    assert!(functions.iter().any(|script| script.name == "fibonacci" && script.self_samples == own));
    if let Some(rows) = python_rows(lab, "script_functions", "") {
        assert!(rows.as_array().unwrap().iter().any(|row| row["name"] == "fibonacci" && row["self"] == own));
    }
    lab.sh("perftap record --for 10ms");
    assert_says(&lab.sh("perftap report").out, &["with native code:", "fibonacci"]);
}

#[test]
fn every_view_gives_a_python_function_the_summarys_share() {
    let lab = Lab::new();
    if let Some(_running) = programs::python(&lab) {
        assert_views_agree_on_fibonacci(&lab, "work.py");
    }
}

#[test]
fn every_view_gives_a_javascript_function_the_summarys_share() {
    let lab = Lab::new();
    if let Some(_running) = programs::node(&lab) {
        assert_views_agree_on_fibonacci(&lab, "work.js");
    }
}
