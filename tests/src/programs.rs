//! Real programs under steady load, for the tests and the benchmarks.

use std::net::TcpListener;
use std::path::PathBuf;

use crate::{Job, Lab, have, have_program, staged, wait_until};

/// The measured job, followed by the processes that put load on it.
pub type Running = Vec<Job>;

/// Starts a program, or returns `None` where it is not installed.
pub type Launcher = fn(&Lab) -> Option<Running>;

pub const ALL: [(&str, Launcher); 6] = [
    ("xz", xz),
    ("redis", redis),
    ("pipeline", pipeline),
    ("node", node),
    ("python", python),
    ("numpy", numpy),
];

pub fn xz(lab: &Lab) -> Option<Running> {
    have_program("xz").then(|| {
        let feeder = lab.spawn(&format!("mkfifo input; while cat {}; do :; done > input", staged("perftap")));
        wait_until("there is input", || lab.path("input").exists());
        let job = lab.spawn("exec perftap run -- xz -T2 < input > /dev/null");
        wait_until("xz has both its workers", || job.threads().len() >= 4);
        vec![job, feeder]
    })
}

pub fn redis(lab: &Lab) -> Option<Running> {
    have_program("redis-server").then(|| {
        let server =
            lab.spawn("exec perftap run -- redis-server --port 0 --unixsocket redis.sock --save '' > log");
        wait_until("redis answers", || lab.try_to("redis-cli -s redis.sock ping").status == 0);
        let load = lab
            .spawn("exec redis-benchmark -s redis.sock -t set,get -r 10000 -n 500000000 -P 4 -q > /dev/null");
        vec![server, load]
    })
}

pub fn pipeline(lab: &Lab) -> Option<Running> {
    let job = lab.launch("exec perftap run -- sh -c 'seq 1 5000000000 | tr 0-9 a-j | gzip -1 | (head -c 1 > /dev/null; echo ready; sha256sum)'");
    Some(vec![job])
}

pub fn node(lab: &Lab) -> Option<Running> {
    have_program("node").then(|| vec![lab.run(&format!("-- node --perf-basic-prof {}", staged("work.js")))])
}

/// The first Python, of those that `tests/run` installs or the machine has, that `trial` works with.
fn find_python(lab: &Lab, environment: &str, trial: &str) -> Option<String> {
    let installed = format!("{}/{environment}/bin/python3", crate::tools().display());
    let candidates = [&*installed, "python3", "python3.14", "python3.13", "python3.12"];
    candidates
        .into_iter()
        .find(|python| lab.try_to(&format!("{python} {trial}")).status == 0)
        .map(String::from)
}

pub fn python(lab: &Lab) -> Option<Running> {
    let python =
        find_python(lab, "pythons/3.13", "-X perf -c 'import sys; assert sys.is_stack_trampoline_active()'");
    have(python.is_some(), "Python 3.12 or later");
    Some(vec![lab.run(&format!("-- {} -X perf {} pure", python?, staged("work.py")))])
}

pub fn numpy(lab: &Lab) -> Option<Running> {
    let python = find_python(lab, "numpy", "-c 'import numpy'");
    have(python.is_some(), "numpy");
    // More threads would mostly spin, and how much depends on what else the machine is doing.
    let job = lab.launch(&format!(
        "OPENBLAS_NUM_THREADS=1 exec perftap run -- {} {} numpy",
        python?,
        staged("work.py")
    ));
    Some(vec![job])
}

/// The directory of PostgreSQL's programs; `None`, with the test skipped, if there is none.
pub fn postgres_directory() -> Option<PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin")).find(|bin| bin.join("initdb").exists());
    have(programs.is_some(), "PostgreSQL");
    programs
}

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
