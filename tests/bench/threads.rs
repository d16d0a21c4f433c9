//! Measures what a default window adds to the creation of a thread, and to a context switch.

use perftap_tests::*;

use crate::figures::{ratios, spread};

const ROUNDS: usize = 11;

/// The values of `PERFTAP_RINGS`. With `thread`, a job has the same events as on a node of any size.
const DESIGNS: [&str; 2] = ["thread", "cpu"];

/// A job, and the nanoseconds that it took in each round.
struct Subject {
    lab: Lab,
    job: Job,
    creation: Vec<f64>,
    switch_of_initial_threads: Vec<f64>,
    switch_of_new_threads: Vec<f64>,
}

impl Subject {
    fn new(uid: u32, launcher: &str) -> Self {
        let lab = Lab::of(uid);
        let mut job = lab.spawn(&format!("exec {launcher} {}", host("thread_cost")));
        job.expect("ready");
        job.have_done("pair 0");
        let (creation, switch_of_initial_threads, switch_of_new_threads) = Default::default();
        Self { lab, job, creation, switch_of_initial_threads, switch_of_new_threads }
    }

    fn time_round(&mut self) {
        self.job.have_done("pair 1");
        let mut time = |command| self.job.ask(command).parse::<f64>().unwrap();
        // A new thread is cheaper to switch until the agent has noticed it, so its first run does not count.
        time("switch 1");
        self.switch_of_new_threads.push(time("switch 1"));
        self.switch_of_initial_threads.push(time("switch 0"));
        self.creation.push(time("create 5000"));
    }

    /// Only one window is open at a time, so that each has the machine and the lockable memory to itself.
    fn time_round_in_window(&mut self) {
        self.lab.start("");
        self.time_round();
        let window = self.lab.stop();
        assert!(window.samples() > 0 && window.list("unsampled").is_empty(), "{}", window.warnings());
    }
}

pub fn cost() {
    each_user(|lab| {
        let mut bare = Subject::new(lab.uid, "");
        let mut measured = DESIGNS
            .map(|design| Subject::new(lab.uid, &format!("env PERFTAP_RINGS={design} perftap run --")));
        for _ in 0..ROUNDS {
            bare.time_round();
            for subject in &mut measured {
                subject.time_round_in_window();
            }
        }
        println!(
            "  as uid {}, bare: creating and joining a thread {} ns, a context switch {} ns",
            lab.uid,
            spread(&bare.creation, 0),
            spread(&bare.switch_of_initial_threads, 0)
        );
        for (design, subject) in DESIGNS.iter().zip(&measured) {
            println!(
                "    rings by {design:6}: creation {} times that; a switch {} between initial threads, {} between new ones",
                ratios(&subject.creation, &bare.creation, 2),
                ratios(&subject.switch_of_initial_threads, &bare.switch_of_initial_threads, 2),
                ratios(&subject.switch_of_new_threads, &bare.switch_of_new_threads, 2)
            );
        }
    });
}
