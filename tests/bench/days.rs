//! Measures the reports of many windows, and counts their false alarms on a steady job.

use std::fs;
use std::path::Path;
use std::time::Duration;

use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::frame::Frame;
use perftap_common::recording::{WindowNumber, directory};
use perftap_tests::*;

use crate::figures::{spread, time_and_peak};

const RECORDED_WINDOWS: u32 = 50;
const WINDOWS: u32 = 10_000;

/// Takes windows of Redis under load on a schedule, and returns once all are closed.
fn record_redis(count: u32, length_ms: u32) -> Option<Lab> {
    let lab = Lab::new();
    let _running = programs::redis(&lab)?;
    std::thread::sleep(Duration::from_secs(1));
    lab.start(&format!("--every {}ms --for {length_ms}ms --count {count}", length_ms + 100));
    while !directory::is_whole(&lab.output(), WindowNumber(count), None) {
        std::thread::sleep(Duration::from_millis(200));
    }
    Some(lab)
}

/// Repeats the recorded windows ten minutes apart, since taking them all would last for hours.
fn repeat_windows(from: &Path, to: &Path) {
    let read = |number| fs::read(&directory::window_files(from, WindowNumber(number)).unwrap()[0]).unwrap();
    let files: Vec<Vec<u8>> = (1..=RECORDED_WINDOWS).map(read).collect();
    for (number, file) in (1..=WINDOWS).zip(files.iter().cycle()) {
        let mut frames = Frames::of(file).unwrap().flatten();
        let Ok(Some(Frame::Begin(mut begin))) = Frame::decode(&frames.next().unwrap()) else {
            panic!("no Begin")
        };
        begin.window = WindowNumber(number);
        begin.start_unix_ns += u64::from(number) * 600_000_000_000;
        let (path, _) =
            directory::create_window_file(to, begin.window, &begin.host, begin.process.pid).unwrap();
        let mut copy = codec::header();
        Frame::Begin(begin).append_to(&mut copy);
        copy.extend(&file[frames.next().unwrap().offset..]);
        fs::write(path, copy).unwrap();
    }
}

pub fn many() {
    for length_ms in [100, 1000] {
        let Some(recorded) = record_redis(RECORDED_WINDOWS, length_ms) else { return };
        let lab = Lab::own();
        repeat_windows(&recorded.output(), &lab.output());
        let samples = lab.window("report --merge --json").samples();
        println!("  {WINDOWS} windows of Redis, of {length_ms} ms each, with {samples} samples:");
        for arguments in ["report --merge", "report", "report --html page.html", "diff 1-last last"] {
            let (seconds, mib): (Vec<f64>, Vec<f64>) = (0..3).map(|_| time_and_peak(&lab, arguments)).unzip();
            println!("    {arguments:24} {} s, {} MiB", spread(seconds, 2), spread(mib, 0));
        }
    }
}

/// Some false alarms are expected, so this cannot be a test.
pub fn alarms() {
    let Some(lab) = record_redis(40, 3000) else { return };
    let windows = lab.report();
    let changed = windows.iter().filter(|window| !window.list("changes").is_empty()).count();
    println!("  redis: {changed} of {} windows of 3 s are said to change part way", windows.len());
    let is_alarm = |number: &u32, name: &str| {
        lab.try_to(&format!("perftap diff {}-{} {number} --fail-if '{name} > 0'", number - 20, number - 1))
            .status
            != 0
    };
    for name in ["significant", "significant-counters"] {
        let alarms = (21..=40).filter(|number| is_alarm(number, name)).count();
        println!("  {alarms} of 20 have `{name}` above 0 against the 20 windows before them");
    }
}
