//! Parses and prints sets of CPUs, which are written as in `0,2-5`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The file that lists the online CPUs.
pub const ONLINE: &str = "/sys/devices/system/cpu/online";

/// This is the kernel's own limit on x86-64.
const MAX_CPUS: u32 = 8192;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpusError {
    #[error("{0:?} is not a list of CPUs; write it like 0,2-5, with numbers below {MAX_CPUS}")]
    NotAList(String),
    #[error("CPU {} is not online; choose from {}", spell(.offline), spell(.online))]
    Offline { offline: BTreeSet<u32>, online: BTreeSet<u32> },
}

/// The CPUs that a user has chosen for a per-CPU window.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cpus {
    /// All CPUs that are online when the window opens.
    Online,
    Listed(BTreeSet<u32>),
}

impl Cpus {
    /// Parses a list of CPUs, or `all`.
    pub fn parse(text: &str) -> Result<Self, CpusError> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::Online);
        }
        parse_list(text).map(Self::Listed).ok_or_else(|| CpusError::NotAList(text.chars().take(40).collect()))
    }

    /// Returns the text that [`Cpus::parse`] turns back into this value.
    pub fn spelling(&self) -> String {
        match self {
            Self::Online => "all".into(),
            Self::Listed(cpus) => spell(cpus),
        }
    }

    /// Returns the chosen CPUs on a machine where those in `online` are online.
    pub fn resolve(&self, online: &BTreeSet<u32>) -> Result<BTreeSet<u32>, CpusError> {
        match self {
            Self::Online => Ok(online.clone()),
            Self::Listed(cpus) if cpus.is_subset(online) => Ok(cpus.clone()),
            Self::Listed(cpus) => Err(CpusError::Offline { offline: cpus - online, online: online.clone() }),
        }
    }
}

/// Parses a list in the kernel's format. Returns `None` if it is malformed or empty.
pub fn parse_list(text: &str) -> Option<BTreeSet<u32>> {
    let parse_cpu = |text: &str| text.trim().parse::<u32>().ok().filter(|cpu| *cpu < MAX_CPUS);
    let mut is_listed = vec![false; MAX_CPUS as usize];
    for range in text.split(',').filter(|range| !range.trim().is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (parse_cpu(first)?, parse_cpu(last)?);
        if first > last {
            return None;
        }
        is_listed[first as usize..=last as usize].fill(true);
    }
    let cpus: BTreeSet<u32> = (0..MAX_CPUS).filter(|cpu| is_listed[*cpu as usize]).collect();
    (!cpus.is_empty()).then_some(cpus)
}

/// Prints a list in the kernel's format.
pub fn spell(cpus: &BTreeSet<u32>) -> String {
    let cpus: Vec<u32> = cpus.iter().copied().collect();
    let spell_range = |range: &[u32]| {
        if range.len() == 1 {
            range[0].to_string()
        } else {
            format!("{}-{}", range[0], range[range.len() - 1])
        }
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(spell_range).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_lists_with_gaps_and_high_numbers() {
        assert_eq!(Cpus::parse(" 300, 2 - 4,0,3,\n").unwrap().spelling(), "0,2-4,300");
        for text in ["", "5-2", "3-2", "-1", "a", "1 2", "0-99999"] {
            assert!(Cpus::parse(text).is_err(), "{text}");
        }
    }
}
