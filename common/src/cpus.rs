//! Sets of CPUs, written as `0,2-5`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// The kernel's own limit on x86-64.
const MOST_CPUS: u32 = 8192;

/// The CPUs of a per-CPU window.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cpus {
    Online,
    Listed(BTreeSet<u32>),
}

impl Cpus {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::Online);
        }
        parse_list(text).map(Self::Listed).ok_or_else(|| {
            format!(
                "{:?} is not a list of CPUs; write it like 0,2-5, with numbers below {MOST_CPUS}",
                text.chars().take(40).collect::<String>()
            )
        })
    }

    pub fn spelling(&self) -> String {
        match self {
            Self::Online => "all".into(),
            Self::Listed(cpus) => spell(cpus),
        }
    }

    /// The CPUs themselves. `online` is the kernel's list.
    pub fn among(&self, online: &BTreeSet<u32>) -> Result<BTreeSet<u32>, String> {
        match self {
            Self::Online => Ok(online.clone()),
            Self::Listed(cpus) if cpus.is_subset(online) => Ok(cpus.clone()),
            Self::Listed(cpus) => {
                Err(format!("CPU {} is not online; choose from {}", spell(&(cpus - online)), spell(online)))
            }
        }
    }
}

pub const ONLINE: &str = "/sys/devices/system/cpu/online";

/// `None` unless it names at least one CPU.
pub fn parse_list(text: &str) -> Option<BTreeSet<u32>> {
    let number = |text: &str| text.trim().parse::<u32>().ok().filter(|cpu| *cpu < MOST_CPUS);
    let mut is_listed = vec![false; MOST_CPUS as usize];
    for range in text.split(',').filter(|range| !range.trim().is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (number(first)?, number(last)?);
        is_listed.get_mut(first as usize..=last as usize).filter(|_| first <= last)?.fill(true);
    }
    Some((0..MOST_CPUS).filter(|cpu| is_listed[*cpu as usize]).collect::<BTreeSet<_>>())
        .filter(|cpus| !cpus.is_empty())
}

pub fn spell(cpus: &BTreeSet<u32>) -> String {
    let cpus: Vec<u32> = cpus.iter().copied().collect();
    let run = |run: &[u32]| {
        if run.len() == 1 { run[0].to_string() } else { format!("{}-{}", run[0], run[run.len() - 1]) }
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(run).collect::<Vec<_>>().join(",")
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
