//! Times a start that has not been armed, alternately with today's agents and with those of the first release.

use std::thread::sleep;
use std::time::Duration;

use perftap::{Options, Session};
use perftap_tests::*;

use crate::figures::{compare, milliseconds};

/// Returns today's command and the first release's.
fn commands() -> Option<[String; 2]> {
    Some([staged("perftap"), first_release(Build::Optimized)?])
}

fn launch(lab: &Lab, command: &str, threads: u32) -> Job {
    let mut job = lab.spawn(&format!("ulimit -n 1024; exec {command} run -- {}", host("worker")));
    job.expect("ready");
    job.have_done(&format!("threads {}", threads - 1));
    job
}

/// Times `start` for each of two rivals in turn. The pause lets the kernel free what the last window had.
fn alternate(labs: &[Lab; 2], rounds: usize, pause_ms: u64, mut start: impl FnMut(usize)) -> [Vec<f64>; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        for (rival, lab) in labs.iter().enumerate() {
            sleep(Duration::from_millis(pause_ms));
            times[rival].push(milliseconds(|| start(rival)));
            lab.sh("perftap stop");
        }
    }
    times
}

/// Today's library commands both agents, so that starting a command is in neither figure.
pub fn unarmed() {
    let Some(commands) = commands() else { return };
    for threads in [1, 100, 1000] {
        let labs = [Lab::own(), Lab::own()];
        let _jobs = [0, 1].map(|rival| launch(&labs[rival], &commands[rival], threads));
        let mut sessions = labs.each_ref().map(|lab| Session::open(&lab.session).unwrap());
        let [ours, theirs] =
            alternate(&labs, 15, 200, |rival| _ = sessions[rival].start(&Options::new()).unwrap());
        compare(&format!("{threads} threads, ms against the first release"), &ours, &theirs, 2);
    }
}

pub fn agents() {
    let Some(commands) = commands() else { return };
    let labs = [Lab::new(), Lab::new()];
    let mut jobs = Vec::new();
    for (lab, command) in labs.iter().zip(&commands) {
        jobs.extend((0..256).map(|_| launch(lab, command, 1)));
    }
    for options in ["", "-F 0"] {
        let start = |rival: usize| drop(labs[rival].sh(&format!("exec {} start {options}", commands[rival])));
        let [ours, theirs] = alternate(&labs, 7, 500, start);
        compare(&format!("`start {options}`, ms against the first release"), &ours, &theirs, 0);
    }
}
