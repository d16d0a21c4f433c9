//! Jobs that are stuck or slow without using a CPU: `dump`, `--off-cpu` and `--wall`.

mod blocked_time;
mod dumps;
mod ranks;
mod refusals;
mod unwinding;

use perftap_tests::*;

const DEBIAN_PYTHON: &str = "/usr/bin/python3";

/// Starts a program with no agent, and waits until it is ready.
fn launch(lab: &Lab, line: &str) -> Job {
    lab.launch(&format!("exec {line}"))
}

fn stuck_python(python: &str, function: &str) -> String {
    format!("{python} -B {} {function}", staged("stuck.py"))
}

/// Returns the rows of a summary's table, without its title and its heading.
#[track_caller]
fn rows_of<'a>(summary: &'a str, title: &str) -> Vec<&'a str> {
    let lines = summary.lines().skip_while(|line| !line.starts_with(title)).skip(2);
    let rows = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    assert!(!rows.is_empty(), "there is no table {title:?} in:\n{summary}");
    rows
}

/// Starts PostgreSQL under `perftap run`. Returns it, and the command of a client.
fn start_postgres(lab: &Lab) -> Option<(Job, String)> {
    let programs = programs::postgres_directory()?.display().to_string();
    lab.sh(&format!("{programs}/initdb --no-sync -A trust data > /dev/null"));
    let options = "-D data -c listen_addresses= -c unix_socket_directories=$PWD -c autovacuum=off";
    let server = lab.spawn(&format!("exec perftap run -- {programs}/postgres {options} 2> log"));
    let client = format!("{programs}/psql -qAt -h $PWD postgres");
    wait_until("the server answers", || lab.try_to(&format!("{client} -c 'create table t()'")).status == 0);
    Some((server, client))
}
