//! The descriptors, mappings and memory that a process holds.

use std::fs;

#[derive(Debug)]
pub struct Footprint {
    /// The descriptors in the tables of its first thread and of its agent.
    pub descriptors: usize,
    pub mappings: usize,
    /// perf's buffers, which not every kernel counts as resident.
    pub ring_kib: u64,
    pub resident_kib: u64,
    pub peak_kib: u64,
}

pub fn threads(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

impl Footprint {
    pub fn of(pid: u32) -> Self {
        let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let (status, maps) = (read("status"), read("maps"));
        let kib = |key: &str| {
            status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
        };
        let agent =
            threads(pid).into_iter().find(|tid| read(&format!("task/{tid}/comm")) == "perftap-agent\n");
        let descriptors = |tid| fs::read_dir(format!("/proc/{pid}/task/{tid}/fd")).map_or(0, Iterator::count);
        let length = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
        };
        Self {
            descriptors: [pid].into_iter().chain(agent).map(descriptors).sum(),
            mappings: maps.lines().count(),
            ring_kib: maps.lines().filter(|line| line.contains("perf_event")).filter_map(length).sum::<u64>()
                / 1024,
            resident_kib: kib("VmRSS:").unwrap(),
            peak_kib: kib("VmHWM:").unwrap(),
        }
    }
}
