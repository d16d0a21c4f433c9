//! Measures how right Python's frames are, and what reading them costs the job, beside py-spy.

use std::time::Duration;

use nix::sys::signal::Signal;
use perftap_tests::*;

use crate::figures::{median_with_confidence, milliseconds, spread};

/// perftap's cost is small beside the machine's noise, so it needs more rounds.
const ROUNDS: usize = 61;
const SPY_ROUNDS: usize = 7;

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

/// Compares default windows on one thread of PyTorch with the job's own timers.
pub fn pytorch() {
    let Some(python) = conda_python("torch") else { return };
    let lab = Lab::new();
    // Memory that glibc returned to the kernel would cost page faults, which an ordinary user's samples leave out.
    let variables = "OMP_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_MAX_=0";
    let mut job = lab.run_with(variables, &format!("-- {python} {} timed", staged("train.py")));
    let (mut reached, mut whole, mut errors) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..5 {
        lab.start("");
        let timed: Vec<f64> = job.ask("5").split(' ').map(|share| share.parse().unwrap()).collect();
        let window = lab.stop();
        let sampled =
            ["py::forward_pass:", "py::backward_pass:", "py::update:"].map(|name| window.share_under(name));
        let differences = sampled.iter().zip(timed).map(|(sampled, timed)| 100.0 * (sampled - timed).abs());
        errors.push(differences.fold(0.0, f64::max));
        reached.push(100.0 * window.share_under("py::step:"));
        whole.push(100.0 * window.whole_share());
    }
    println!("  % of samples that reach the script: {}", spread(reached, 1));
    println!("  % of native stacks that are whole: {}", spread(whole, 1));
    println!("  largest error of a phase, in points: {}", spread(errors, 1));
}

/// Times `stop` with its summary. The first one of a job also finds no symbols copied or cached.
pub fn stop() {
    let Some(python) = conda_python("torch") else { return };
    let (mut first, mut later) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let lab = Lab::new();
        let _job = lab.run_with("OMP_NUM_THREADS=1", &format!("-- {python} {}", staged("train.py")));
        for window in 0..3 {
            lab.start("");
            std::thread::sleep(std::time::Duration::from_secs(3));
            let times = if window == 0 { &mut first } else { &mut later };
            times.push(milliseconds(|| drop(lab.sh("exec perftap stop"))));
        }
    }
    println!("  a job's first `stop` takes {} ms, and a later one {} ms", spread(first, 0), spread(later, 0));
}

fn time_work(job: &mut Job) -> f64 {
    milliseconds(|| job.have_done("fixed 120"))
}

/// Each round times the same work in one process, first bare and then under a profiler that has already started.
pub fn slowdown() {
    for python in interpreters() {
        let lab = Lab::new();
        let mut job = launch(&lab, &python);
        println!("  {python}, % slower:");
        for options in ["", "-F 999"] {
            let mut slowdowns = Vec::new();
            for _ in 0..ROUNDS {
                let bare_ms = time_work(&mut job);
                lab.start(options);
                job.have_done("fixed 20");
                slowdowns.push(100.0 * (time_work(&mut job) / bare_ms - 1.0));
                assert!(!lab.stop().list("script_functions").is_empty());
            }
            let [low, median, high] = median_with_confidence(&slowdowns);
            println!("    perftap {options:19} {median:.1} (95% interval {low:.1} to {high:.1})");
        }
        for options in ["--native --rate 249", "--native --rate 999"] {
            let slowdowns: Vec<f64> =
                (0..SPY_ROUNDS).map(|_| slowdown_under_spy(&lab, &mut job, options)).collect();
            println!("    py-spy {options:20} {}", spread(slowdowns, 1));
        }
    }
}

fn slowdown_under_spy(lab: &Lab, job: &mut Job, options: &str) -> f64 {
    let bare_ms = time_work(job);
    let program = format!("{}/numpy/bin/py-spy", tools().display());
    let mut spy =
        lab.spawn(&format!("exec {program} record -f raw -o spy.txt {options} --pid {} > log", job.pid));
    std::thread::sleep(Duration::from_millis(200));
    time_work(job);
    let measured_ms = time_work(job);
    signal(spy.pid, Signal::SIGINT);
    spy.finish();
    assert_says(&lab.sh("cat spy.txt; rm spy.txt").out, &["leaf_a"]);
    100.0 * (measured_ms / bare_ms - 1.0)
}
