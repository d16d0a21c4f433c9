//! Reads a counter file, the argument of `-i`: either `pmc:` lines, or rocprofv3's list of jobs in YAML or
//! JSON. To rocprofv3, a "job" is one pass over a program with one set of counters.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use perftap_common::event::Event;
use perftap_common::event::pmc::{self, CounterFile, SetReader, SkipPolicy};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::session::libpfm;
use crate::support::console;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Why a counter file cannot be used. The message is meant to follow the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum CounterFileError {
    #[error("cannot read it: {0}")]
    Unreadable(io::Error),
    #[error("it is larger than 1 MiB, so it is no list of counters; name a file of `pmc:` lines")]
    TooLarge,
    #[error("{0}")]
    BadLines(Cause),
    #[error("it is not rocprofv3's JSON: {0}")]
    BadJson(serde_json::Error),
    #[error("it is not rocprofv3's YAML: {0}")]
    BadYaml(Cause),
    #[error("its list of jobs is empty; add one like {{\"pmc\": [\"task-clock\"]}}")]
    NoJobs,
    #[error("job {number}: {cause}")]
    BadJob { number: usize, cause: Cause },
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Deserialize)]
#[serde(expecting = "a mapping with the key `jobs`")]
struct RocprofInput {
    jobs: Vec<RocprofJob>,
}

#[derive(Deserialize)]
#[serde(expecting = "a job, such as {\"pmc\": [\"task-clock\"]}")]
struct RocprofJob {
    pmc: Option<CounterNames>,
    /// The sets that rocprofv3 multiplexes within one run.
    pmc_groups: Option<Vec<CounterNames>>,
    #[serde(flatten)]
    gpu_settings: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the names of counters, such as [\"task-clock\", \"page-faults\"]")]
enum CounterNames {
    List(Vec<String>),
    Line(String),
}

/// Returns the contents of the file, decoded as its byte order mark says, or else as UTF-8.
pub fn read_text(path: &Path) -> Result<String, CounterFileError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(CounterFileError::Unreadable)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(CounterFileError::TooLarge);
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// Returns the sets of events in `text`, the contents of `path`, and tells the user what was skipped.
pub fn parse_sets(
    path: &Path,
    text: &str,
    keeps_gpu_sets: bool,
) -> Result<Vec<Vec<Event>>, CounterFileError> {
    let mut counters = parse(path, text)?;
    if keeps_gpu_sets {
        counters.keep_gpu_sets();
    }
    for notice in &counters.notices {
        console::tell(&format!("{}: {notice}", path.display()));
    }
    if counters.sets.is_empty() {
        console::tell(&format!("{} has no CPU event, so the usual ones are counted", path.display()));
    }
    Ok(counters.sets)
}

/// Returns the counters in `text`. The extension of `path` tells JSON from YAML.
pub fn parse(path: &Path, text: &str) -> Result<CounterFile, CounterFileError> {
    // The contents decide the format, since a file of `pmc:` lines may have any name, and a pipe has none.
    let is_bracketed = text.trim_start().starts_with(['{', '[']);
    let has_jobs = text.lines().any(|line| line.trim_start_matches([' ', '"', '\'']).starts_with("jobs"));
    if !is_bracketed && !has_jobs {
        return pmc::parse(text, &libpfm::catalog(), SkipPolicy::GpuNames)
            .map_err(|error| CounterFileError::BadLines(error.into()));
    }
    let is_json = match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => true,
        Some("yaml" | "yml") => false,
        _ => is_bracketed,
    };
    let input: RocprofInput = if is_json {
        serde_json::from_str(text).map_err(CounterFileError::BadJson)?
    } else {
        let options = serde_saphyr::options! { with_snippet: false };
        serde_saphyr::from_str_with_options(text, options)
            .map_err(|error| CounterFileError::BadYaml(error.into()))?
    };
    counters_of_jobs(input.jobs)
}

fn counters_of_jobs(jobs: Vec<RocprofJob>) -> Result<CounterFile, CounterFileError> {
    if jobs.is_empty() {
        return Err(CounterFileError::NoJobs);
    }
    let catalog = libpfm::catalog();
    let mut reader = SetReader::new(&catalog, SkipPolicy::GpuNames);
    let mut gpu_settings = Vec::new();
    for (number, job) in (1..).zip(jobs) {
        for names in job.pmc.into_iter().chain(job.pmc_groups.into_iter().flatten()) {
            let list = match names {
                CounterNames::List(names) => names.join(","),
                CounterNames::Line(line) => line,
            };
            reader.add(&list).map_err(|error| CounterFileError::BadJob { number, cause: error.into() })?;
        }
        gpu_settings.extend(job.gpu_settings.into_keys());
    }
    Ok(reader.finish("settings that are for rocprofv3", gpu_settings))
}
