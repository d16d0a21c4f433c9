//! Decides whether a measured amount falls short of the expected one by enough to matter.

use perftap_common::process::Pid;

use crate::support::sum::saturating_sum;

/// The expected and the measured amount, for one row of counters or for a whole file.
#[derive(Clone, Copy, Default)]
pub struct Balance {
    /// The row's process, or for a whole file the process with most of the difference. It is `None` in a
    /// per-CPU window.
    pub pid: Option<Pid>,
    pub is_whole_file: bool,
    pub expected: u64,
    /// The least that would be measured if every known cause of loss had taken its full effect.
    pub lower_bound: u64,
    pub measured: u64,
}

impl Balance {
    /// Returns by how much the measured amount is below the lower bound.
    pub fn deficit(&self) -> u64 {
        self.lower_bound.saturating_sub(self.measured)
    }
}

/// Returns the sum of `rows` if its deficit exceeds the `tolerance` for its lower bound, and otherwise each
/// row whose deficit does.
///
/// The `unattributed` amount may belong to any row, and so may what another row has in excess, so both are
/// taken off a deficit.
pub fn find_shortfalls(rows: &[Balance], unattributed: u64, tolerance: impl Fn(u64) -> u64) -> Vec<Balance> {
    let sum_of = |field: fn(&Balance) -> u64| saturating_sum(rows.iter().map(field));
    let is_short =
        |row: &Balance, credit: u64| row.deficit().saturating_sub(credit) > tolerance(row.lower_bound);
    let whole_file = Balance {
        pid: rows.iter().max_by_key(|row| row.deficit()).and_then(|row| row.pid),
        is_whole_file: true,
        expected: sum_of(|row| row.expected),
        lower_bound: sum_of(|row| row.lower_bound),
        measured: sum_of(|row| row.measured),
    };
    if is_short(&whole_file, unattributed) {
        return vec![whole_file];
    }
    let excess = sum_of(|row| row.measured.saturating_sub(row.expected));
    rows.iter().filter(|row| is_short(row, excess.saturating_add(unattributed))).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each row's expected and measured amount. Returns each shortfall's pid, and whether it is the sum.
    fn shortfalls(rows: &[(u64, u64)], unattributed: u64) -> Vec<(u32, bool)> {
        let balance = |(pid, &(expected, measured))| Balance {
            pid: Some(Pid(pid)),
            is_whole_file: false,
            expected,
            lower_bound: expected,
            measured,
        };
        let rows: Vec<Balance> = (1..).zip(rows).map(balance).collect();
        let found = find_shortfalls(&rows, unattributed, |lower_bound| lower_bound / 10);
        found.into_iter().map(|row| (row.pid.unwrap().0, row.is_whole_file)).collect()
    }

    #[test]
    fn a_small_process_is_not_hidden_by_a_large_one() {
        assert_eq!(shortfalls(&[(10_000, 10_000), (100, 0)], 0), [(2, false)]);
        assert_eq!(shortfalls(&[(100, 100), (100, 0)], 0), [(2, true)]);
    }

    #[test]
    fn what_is_measured_elsewhere_is_not_missing() {
        assert_eq!(shortfalls(&[(10_000, 10_100), (100, 0)], 0), []);
        assert_eq!(shortfalls(&[(100, 0)], 95), []);
    }
}
