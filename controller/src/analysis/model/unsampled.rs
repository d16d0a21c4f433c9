//! The parts of a job that should have been sampled and are not, and the warning that names them.
//!
//! A live session and a window are described by the same code, so that both give the same warning.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use perftap_common::cpus;

use crate::support::units::{count, plural};

/// A warning names at most this many processes, or ranges of ranks. The JSON has them all.
const MAX_NAMED: usize = 8;

/// Processes that lack samples for one reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Unsampled {
    pub processes: Vec<UnsampledProcess>,
    /// This is `None` if the processes are not sampled at all.
    pub threads: Option<ThreadShare>,
    /// The cause and the remedy.
    pub why: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnsampledProcess {
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
}

/// How many of the threads that some agents measure are not sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ThreadShare {
    pub unsampled: u64,
    pub of: u64,
}

/// How much of a job is measured.
#[derive(Clone, Copy)]
pub struct JobSize {
    pub ranks: usize,
    pub processes: usize,
}

impl ThreadShare {
    /// Returns `None` if that is all the threads.
    pub fn of_some(unsampled: u32, of: u32) -> Option<Self> {
        (unsampled < of).then_some(Self { unsampled: unsampled.into(), of: of.into() })
    }
}

impl Unsampled {
    /// Joins the parts that have the same reason, but not whole processes with some threads of others.
    pub fn join(parts: Vec<Self>) -> Vec<Self> {
        let mut groups: IndexMap<(bool, String), Self> = IndexMap::new();
        for part in parts {
            let key = (part.threads.is_some(), part.why.clone());
            let Some(group) = groups.get_mut(&key) else {
                groups.insert(key, part);
                continue;
            };
            group.processes.extend(part.processes);
            if let (Some(sum), Some(more)) = (&mut group.threads, part.threads) {
                sum.unsampled += more.unsampled;
                sum.of += more.of;
            }
        }
        groups.into_values().collect()
    }

    pub fn ranks(&self) -> BTreeSet<u32> {
        self.processes.iter().filter_map(|process| process.rank).collect()
    }

    /// Returns the warning, as in `23 of 32 ranks are not sampled (ranks 9-31): CAUSE; REMEDY`.
    pub fn describe(&self, job: JobSize) -> String {
        let ranks = self.ranks();
        let (subject, names, number) = match ranks.first() {
            Some(rank) if ranks.len() == 1 => (format!("rank {rank}"), String::new(), 1),
            Some(_) => {
                let subject = format!("{} of {} ranks", count(ranks.len() as u64), count(job.ranks as u64));
                (subject, format!(" (ranks {})", list_ranks(&ranks)), ranks.len() as u64)
            }
            None if self.processes.len() >= job.processes => ("the job".into(), String::new(), 1),
            None => {
                let subject = plural(self.processes.len(), "process", "processes");
                (subject, format!(" ({})", self.list_processes()), self.processes.len() as u64)
            }
        };
        let (threads, number) = match self.threads {
            Some(ThreadShare { unsampled, of }) => {
                (format!("{} of {} threads in ", count(unsampled), count(of)), unsampled)
            }
            None => (String::new(), number),
        };
        let verb = if number == 1 { "is" } else { "are" };
        format!("{threads}{subject} {verb} not sampled{names}: {}", self.why)
    }

    fn list_processes(&self) -> String {
        let name = |process: &UnsampledProcess| format!("pid {} on {}", process.pid, process.host);
        let names: Vec<String> = self.processes.iter().take(MAX_NAMED).map(name).collect();
        names.join(", ") + if self.processes.len() > MAX_NAMED { " and more" } else { "" }
    }
}

/// Lists ranks in the form that `--rank` takes, which is that of a list of CPUs.
fn list_ranks(ranks: &BTreeSet<u32>) -> String {
    let all = cpus::spell(ranks);
    match all.match_indices(',').nth(MAX_NAMED - 1) {
        Some((end, _)) => format!("{} and more", &all[..end]),
        None => all,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(pid: u32, rank: Option<u32>, threads: u32, why: &str) -> Unsampled {
        Unsampled {
            processes: vec![UnsampledProcess { host: "n1".into(), pid, rank }],
            threads: ThreadShare::of_some(threads, 10),
            why: why.into(),
        }
    }

    fn warnings(parts: Vec<Unsampled>, ranks: usize, processes: usize) -> Vec<String> {
        Unsampled::join(parts).iter().map(|group| group.describe(JobSize { ranks, processes })).collect()
    }

    #[test]
    fn ranks_with_one_reason_get_one_warning() {
        let mut parts: Vec<_> = (9..32).map(|rank| part(rank, Some(rank), 10, "full")).collect();
        parts.extend([4, 1, 2].map(|rank| part(rank, Some(rank), 3, "full")));
        parts.push(part(0, Some(0), 10, "denied"));
        assert_eq!(
            warnings(parts, 32, 32),
            [
                "23 of 32 ranks are not sampled (ranks 9-31): full",
                "9 of 30 threads in 3 of 32 ranks are not sampled (ranks 1-2,4): full",
                "rank 0 is not sampled: denied",
            ]
        );
    }

    #[test]
    fn a_long_list_is_cut_and_its_number_is_not() {
        let parts = (0..2000).map(|half| part(half, Some(2 * half), 10, "full")).collect();
        assert_eq!(
            warnings(parts, 4000, 4000),
            ["2,000 of 4,000 ranks are not sampled (ranks 0,2,4,6,8,10,12,14 and more): full"]
        );
    }

    #[test]
    fn a_job_without_ranks_is_named_by_its_processes() {
        let warning = |threads, processes| warnings(vec![part(41, None, threads, "full")], 0, processes);
        assert_eq!(warning(10, 1), ["the job is not sampled: full"]);
        assert_eq!(warning(1, 1), ["1 of 10 threads in the job is not sampled: full"]);
        assert_eq!(warning(10, 2), ["1 process is not sampled (pid 41 on n1): full"]);
    }
}
