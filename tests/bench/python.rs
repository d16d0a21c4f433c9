//! Measures how right Python's frames are, and what reading them costs the job, beside py-spy.

use std::time::Duration;

use nix::sys::signal::Signal;
use perftap_tests::*;

use crate::figures::{milliseconds, spread};

const ROUNDS: usize = 15;

/// Debian's Python, and the oldest and the newest of conda-forge's that are read.
fn interpreters() -> Vec<String> {
    let conda = ["pythons/3.9", "pythons/3.14"].into_iter().filter_map(conda_python);
    ["/usr/bin/python3".into()].into_iter().chain(conda).collect()
}

fn launch(lab: &Lab, python: &str) -> Job {
    lab.run(&format!("-- {python} -B {}", staged("frames.py")))
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

pub fn accuracy() {
    for python in interpreters() {
        let lab = Lab::new();
        let mut job = launch(&lab, &python);
        let mut take = |lines: &[&str]| {
            lab.start("-F 999");
            job.have_all_done(lines);
            lab.stop();
            PythonSample::all_in(&lab)
        };
        let count =
            |samples: &[PythonSample], name| samples.iter().filter(|sample| sample.is_under(name)).count();

        let split = take(&["split 6000"]);
        let (thrice, once) = (count(&split, "thrice"), count(&split, "once"));
        let (bursts, sleep) = (take(&["bursts 1500"]), line_of("sleep"));
        let asleep = bursts.iter().filter(|sample| sample.is_on_line(sleep)).count();
        let mixed = take(&[
            "plain 3000",
            "generators 2000",
            "callbacks 2000",
            "coroutines 2000",
            "threads 2000",
            "generated 2000",
        ]);
        let read = mixed.iter().filter(|sample| !sample.frames.is_empty()).count();
        let Proof { checked, wrong } = Proof::of(&lab);
        println!(
            "  {python}: {:.1}% in the 3 of a 3:1 split; {:.1}% on the line that sleeps; {:.1}% of {} samples read; \
             {} of {checked} stacks wrong",
            percent(thrice, thrice + once),
            percent(asleep, count(&bursts, "bursts")),
            percent(read, mixed.len()),
            mixed.len(),
            wrong.len()
        );
    }
}

/// Each round times the same work bare and under each profiler, in one process.
pub fn slowdown() {
    let spy = format!("{}/numpy/bin/py-spy record --format raw --output spy.txt", tools().display());
    let profilers = [
        ("perftap", "perftap record".to_owned()),
        ("perftap -F 999", "perftap record -F 999".to_owned()),
        ("py-spy --native, 249 Hz", format!("{spy} --native --rate 249 --pid PID")),
        ("py-spy --native, 999 Hz", format!("{spy} --native --rate 999 --pid PID")),
        ("py-spy, 100 Hz", format!("{spy} --pid PID")),
    ];
    for python in interpreters() {
        let lab = Lab::new();
        let mut job = launch(&lab, &python);
        let pid = job.pid.to_string();
        let mut time = || milliseconds(|| job.have_done("fixed 300"));
        let mut slowdowns = vec![Vec::new(); profilers.len()];
        for _ in 0..ROUNDS {
            for ((_, command), slowdowns) in profilers.iter().zip(&mut slowdowns) {
                let bare_ms = time();
                let mut profiler = lab.spawn(&format!("exec {} > /dev/null", command.replace("PID", &pid)));
                // Neither profiler's own start is timed.
                std::thread::sleep(Duration::from_millis(200));
                time();
                slowdowns.push(100.0 * (time() / bare_ms - 1.0));
                signal(profiler.pid, Signal::SIGINT);
                profiler.finish();
            }
        }
        println!("  {python}, % slower:");
        for ((name, _), slowdowns) in profilers.iter().zip(&slowdowns) {
            println!("    {name:24} {}", spread(slowdowns, 1));
        }
    }
}
