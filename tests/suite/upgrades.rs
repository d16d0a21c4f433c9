//! Recordings and jobs outlive the perftap that began them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use perftap_common::control::{Session, Slot};
use perftap_common::name::Segment;
use perftap_common::recording::codec::VERSION;
use perftap_tests::*;
use serde_json::Value;

/// A later version may add fields, and word its warnings anew.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value, at: &str) {
    match then {
        Value::Object(fields) => {
            for (name, then) in fields {
                assert_keeps(&now[name], then, &format!("{at}.{name}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{at}");
            let kept = items.iter().enumerate().filter(|_| !at.ends_with(".warnings"));
            for (index, then) in kept {
                assert_keeps(&now[index], then, &format!("{at}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{at}"),
    }
}

/// `tests/recordings/README.md` says what these recordings hold.
fn recordings() -> Vec<PathBuf> {
    let entries = fs::read_dir(repository().join("tests/recordings")).unwrap();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect()
}

/// Returns a lab that has a copy of the recording in `old`.
fn lab_with(recording: &Path) -> Lab {
    let lab = Lab::own();
    lab.sh(&format!("cp -r '{}' old", recording.display()));
    lab
}

#[test]
fn a_recording_of_every_released_format_opens_whole() {
    let mut versions = BTreeSet::new();
    for released in recordings() {
        assert_opens_whole(&released);
        for entry in fs::read_dir(released.join("window-0001")).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "rec") {
                versions.insert(u32::from_le_bytes(fs::read(path).unwrap()[8..12].try_into().unwrap()));
            }
        }
    }
    assert_eq!(versions, BTreeSet::from_iter(1..=VERSION), "tests/recordings/make adds a recording");
}

/// The stored reports show only that nothing has changed. This shows that what they say is true.
#[test]
fn the_recordings_give_the_known_answers_of_their_jobs() {
    for recording in recordings() {
        println!("{}", recording.display());
        let windows = Window::all(&lab_with(&recording).json("perftap report old --json"));
        let is_first_format = recording.ends_with("format-1");
        let functions = if is_first_format { "functions" } else { "script_functions" };
        for (window, truth) in windows.iter().zip([0.75, 0.25]) {
            let [solve, store] = ["solve", "store"].map(|name| samples_of(window, functions, name) as f64);
            assert!((solve / (solve + store) - truth).abs() < 0.06, "{solve} to {store}");
        }
        if is_first_format {
            continue;
        }
        assert_has_stacks_and_waits(&windows[2], &windows[3]);
        if !recording.ends_with("format-2") {
            assert_has_gpu_and_memory(&windows[4], &windows[5]);
        }
    }
}

fn samples_of(window: &Window, list: &str, name: &str) -> u64 {
    window.list(list).iter().find(|function| function["name"] == name).unwrap()["total"].as_u64().unwrap()
}

fn assert_has_stacks_and_waits(stacks: &Window, waits: &Window) {
    // The generated code has run for a tenth of a second.
    let rate = stacks["samples"]["frequency"].as_u64().unwrap();
    assert_near(samples_of(stacks, "functions", "solve"), rate / 10, 0.25);
    assert_says(&stacks.warnings(), &["are cut short", "have guessed callers"]);
    let summary = Dump(waits["dump"].clone()).summary();
    assert_says(
        &summary,
        &["deadlock in pid", "pthread_mutex_lock < transfer", "pthread_mutex_lock < audit"],
    );
    // Two threads have waited for the GIL all the time.
    assert_near(waits.count("gil-wait-time"), 2 * waits["duration_ns"].as_u64().unwrap(), 0.2);
}

fn assert_has_gpu_and_memory(gpu: &Window, memory: &Window) {
    assert_eq!(["short_kernel", "long_kernel"].map(|name| gpu.kernel_calls(name)), [20, 20]);
    assert_eq!(gpu.gpu_list("copies")[0]["bytes"], 1 << 20);
    assert_eq!(gpu.gpu_list("devices")[0]["idle_in"][0]["function"], "next_batch");
    assert_eq!(gpu["gpu_figures"][0]["memory_bytes"], 3_u64 << 30);

    // The interpreter needs less than 64 MiB itself.
    assert!((64..128).contains(&(memory.count("rss") >> 20)));
    assert!((256..384).contains(&(memory.count("resident-bytes") >> 20)));
    let nap = memory.region("nap");
    assert!(nap["calls"] == 10 && nap["wall_ns"].as_u64() >= Some(1_000_000_000), "{nap}");
}

fn assert_opens_whole(released: &Path) {
    let lab = lab_with(released);
    let then = serde_json::from_slice(&fs::read(released.join("report.json")).unwrap()).unwrap();
    let now = lab.json("perftap report old --json");
    assert_keeps(&now, &then, &released.display().to_string());
    for window in Window::all(&now) {
        window.assert_complete();
    }
    for view in
        ["diff old 1 2", "report old --html -", "export old --format folded", "export old --format perfetto"]
    {
        assert_says(&lab.sh(&format!("perftap {view}")).out, &["solve"]);
    }
}

/// The job is suspended, so that its board stays as another version would have it.
#[test]
fn a_controller_and_a_job_of_different_protocols_say_so_and_harm_nothing() {
    let lab = Lab::new();
    let mut job = lab.worker("--start");
    let board = File::options().write(true).open(lab.board()).unwrap();
    let set_version = |version: u32| board.write_all_at(&version.to_ne_bytes(), 8).unwrap();
    job.while_suspended(|| {
        set_version(2);
        let both = ["control protocol 2", "this perftap speaks 1"];
        let remedy = [&both[..], &["use the perftap that launched the job"]].concat();
        for verb in ["status", "start", "stop", "exit", "record --for 1s"] {
            lab.fails(&format!("perftap {verb}"), 1, &remedy);
        }
        lab.fails("env -u PERFTAP_SESSION perftap ls", 0, &[&[&*lab.session], &both[..]].concat());
        assert_eq!(lab.fails("perftap run -- echo unharmed", 0, &both).out, "unharmed\n");
        assert_eq!(
            lab.sh("LD_PRELOAD=$(perftap lib-path) PERFTAP_LOG=log /bin/echo unharmed").out,
            "unharmed\n"
        );
        assert_says(&lab.sh("cat log").out, &both);
        set_version(1);
    });
    job.have_done("touch 5000");
    assert_near(lab.stop().count("page-faults"), 5000, 0.01);
}

/// The agent's slot is given the bytes of the first release, which it keeps until the agent next answers.
#[test]
fn an_agent_of_the_first_release_is_asked_only_for_what_it_can_measure() {
    let lab = Lab::own();
    let mut job = lab.worker("");
    lab.wait_for_state("idle");
    let session = Session::read(&Segment::of(lab.uid, &lab.session.parse().unwrap())).unwrap();
    let member = &session.members[0];
    session.board.answer(member.index, &Slot { revision: None, ..member.slot.clone() }).unwrap();

    for options in
        ["-e faults:D", "--sample-event faults:pp", "--metric x=faults:G", "--after 1h -e '{cs}:W'"]
    {
        lab.fails(
            &format!("perftap start {options}"),
            1,
            &[&format!("pid {} is of an older perftap", job.pid)],
        );
    }
    assert!(!lab.output().exists());
    // With short stacks the ring holds the whole burst of samples, however late the agent gets a CPU.
    lab.start("-e 'mine{faults/period=50,scale=2/,faults}:u' --stack-size 4K");
    job.have_done("touch 5000");
    let window = lab.stop();
    assert_near(window.count("page-faults:u#2"), 5000, 0.01);
    assert_near(window.function("touch", "total"), 100, 0.05);
    assert!(window["counters"]["page-faults:u"].get("converted").is_none());
}

/// Such an agent would drop the second schedule whenever it writes to the board.
#[test]
fn an_agent_of_the_first_release_gets_a_schedule_or_a_flight_recorder_and_never_both() {
    let lab = Lab::own();
    let job = lab.worker("");
    let options = ["--after 1h --for 1s", "--last 10s"];
    for (first, second) in [(0, 1), (1, 0)] {
        lab.start(options[first]);
        let session = Session::read(&Segment::of(lab.uid, &lab.session.parse().unwrap())).unwrap();
        let member = &session.members[0];
        session.board.answer(member.index, &Slot { revision: None, ..member.slot.clone() }).unwrap();
        let why =
            format!("pid {} is of an older perftap, which cannot run a flight recorder beside", job.pid);
        lab.fails(&format!("perftap start {}", options[second]), 1, &[&why]);
        assert_eq!(lab.sh("perftap stop").err.matches("cancelled").count(), 1);
    }
}
