//! The output of `dump --json`, and what the tests of waiting threads share.

use serde_json::Value;

use crate::footprint::threads;
use crate::stage::line_with;
use crate::{Lab, compile, until, wait_until};

#[derive(Clone, Debug)]
pub struct Dump(pub Value);

impl std::ops::Deref for Dump {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Dump {
    #[track_caller]
    pub fn of(lab: &Lab, arguments: impl std::fmt::Display) -> Self {
        Self(lab.json(&format!("perftap dump --json {arguments}")))
    }

    /// Takes dumps until the job has got to where its summary has all of `phrases`.
    #[track_caller]
    pub fn once_it_says(lab: &Lab, arguments: impl std::fmt::Display, phrases: &[&str]) -> Self {
        let mut last_summary = String::new();
        until(&format!("a dump says {phrases:?}"), || {
            let dump = Self::of(lab, &arguments);
            if std::mem::replace(&mut last_summary, dump.summary()) != dump.summary() {
                println!("{}", dump.summary());
            }
            phrases.iter().all(|phrase| dump.summary().contains(phrase)).then_some(dump)
        })
    }

    pub fn threads(&self) -> &[Value] {
        self["threads"].as_array().unwrap()
    }

    #[track_caller]
    pub fn thread(&self, name: &str) -> &Value {
        let found = self.threads().iter().find(|thread| thread["name"] == name);
        found.unwrap_or_else(|| panic!("no thread is named {name}: {:#}", self.0))
    }

    /// The names of a thread's frames, innermost first, as in `read < load < main`.
    #[track_caller]
    pub fn stack(&self, name: &str) -> String {
        let frames = self.thread(name)["stack"].as_array().unwrap();
        Vec::from_iter(frames.iter().map(|frame| frame["name"].as_str().unwrap())).join(" < ")
    }

    pub fn summary(&self) -> String {
        self.lines("summary")
    }

    pub fn warnings(&self) -> String {
        self.lines("warnings")
    }

    fn lines(&self, field: &str) -> String {
        Vec::from_iter(self[field].as_array().unwrap().iter().map(|line| line.as_str().unwrap())).join("\n")
    }
}

/// Returns `FILE:LINE` for the line of a host that has `comment`.
#[track_caller]
pub fn place_of(file: &str, comment: &str) -> String {
    format!("{file}:{}", line_with(file, comment))
}

/// Returns once the process has at least `count` threads, and all of them are asleep.
#[track_caller]
pub fn wait_until_blocked(pid: u32, count: usize) {
    let is_asleep = |tid: &u32| crate::job::state(*tid) == Some('S');
    wait_until("all threads are blocked", || {
        let threads = threads(pid);
        threads.len() >= count && threads.iter().all(is_asleep)
    });
}

/// `tests/hosts/stalls.c`, built with Open MPI and OpenMP.
pub fn stalls() -> String {
    compile("stalls.c", "mpicc.openmpi -fopenmp", "")
}
