//! Reads the file of `-i`: `pmc:` lines, or the list of jobs that rocprofv3 takes in YAML or JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use perftap_common::event::Event;
use perftap_common::event::pmc::{self, Counters, PassOver, SetReader};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::session::libpfm;
use crate::support::console;

const MOST_FILE_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(expecting = "a mapping with the key `jobs`")]
struct Input {
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
#[serde(expecting = "a job, such as {\"pmc\": [\"task-clock\"]}")]
struct Job {
    pmc: Option<Names>,
    /// Sets that rocprofv3 takes in turn within one run.
    pmc_groups: Option<Vec<Names>>,
    #[serde(flatten)]
    gpu_settings: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the names of counters, such as [\"task-clock\", \"page-faults\"]")]
enum Names {
    List(Vec<String>),
    Line(String),
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MOST_FILE_BYTES {
        return Err(
            "it is larger than 1 MiB, so it is no list of counters; name a file of `pmc:` lines".into()
        );
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// Also tells the user what was passed over.
pub fn read_sets(path: &Path, text: &str) -> Result<Vec<Vec<Event>>, String> {
    let counters = parse(path, text)?;
    for notice in &counters.notices {
        console::tell(&format!("{}: {notice}", path.display()));
    }
    if counters.sets.is_empty() {
        console::tell(&format!("{} has no CPU event, so the usual ones are counted", path.display()));
    }
    Ok(counters.sets)
}

/// The text says which form it has, since a file of `pmc:` lines may have any name, and a pipe has none.
fn parse(path: &Path, text: &str) -> Result<Counters, String> {
    let is_bracketed = text.trim_start().starts_with(['{', '[']);
    let has_jobs = text.lines().any(|line| line.trim_start_matches([' ', '"', '\'']).starts_with("jobs"));
    if !is_bracketed && !has_jobs {
        return pmc::parse(text, &libpfm::catalog(), PassOver::GpuNames);
    }
    let is_json = match path.extension().and_then(|ending| ending.to_str()) {
        Some("json") => true,
        Some("yaml" | "yml") => false,
        _ => is_bracketed,
    };
    let input = if is_json {
        serde_json::from_str(text).map_err(|error| format!("it is not rocprofv3's JSON: {error}"))?
    } else {
        let options = serde_saphyr::options! { with_snippet: false };
        serde_saphyr::from_str_with_options(text, options)
            .map_err(|error| format!("it is not rocprofv3's YAML: {error}"))?
    };
    sets_of_jobs(input)
}

fn sets_of_jobs(Input { jobs }: Input) -> Result<Counters, String> {
    if jobs.is_empty() {
        return Err("its list of jobs is empty; add one like {\"pmc\": [\"task-clock\"]}".into());
    }
    let catalog = libpfm::catalog();
    let mut reader = SetReader::new(&catalog, PassOver::GpuNames);
    let mut gpu_settings = Vec::new();
    for (number, job) in (1..).zip(jobs) {
        for names in job.pmc.into_iter().chain(job.pmc_groups.into_iter().flatten()) {
            let list = match names {
                Names::List(names) => names.join(","),
                Names::Line(line) => line,
            };
            reader.add(&list).map_err(|error| format!("job {number}: {error}"))?;
        }
        gpu_settings.extend(job.gpu_settings.into_keys());
    }
    Ok(reader.finish("settings that are for rocprofv3", gpu_settings))
}
