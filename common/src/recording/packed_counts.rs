//! The form in which [`Counts`] are written, which names a scope once for all its rows that follow each other.
//!
//! As in `frame.rs`, a field that has been released is never reordered or removed.

use serde::{Deserialize, Serialize};

use super::counts::{Counts, Reading, Row, Scope};

#[derive(Serialize, Deserialize)]
pub struct PackedCounts {
    /// This has all but the rows.
    counts: Counts,
    /// Each row's scope, unless that is the previous row's, with its counter and its reading.
    rows: Vec<(Option<Scope>, u32, Reading)>,
}

impl PackedCounts {
    pub fn of(counts: &Counts) -> Self {
        let (mut rows, mut previous) = (Vec::with_capacity(counts.rows.len()), None);
        for &Row { scope, counter, reading } in &counts.rows {
            rows.push(((previous.replace(scope) != Some(scope)).then_some(scope), counter, reading));
        }
        Self { counts: Counts { rows: Vec::new(), withdrawn: counts.withdrawn.clone(), ..*counts }, rows }
    }

    /// Returns `None` if the first row has no scope.
    pub fn unpack(self) -> Option<Counts> {
        let Self { mut counts, rows } = self;
        let mut current = None;
        for (scope, counter, reading) in rows {
            current = scope.or(current);
            counts.rows.push(Row { scope: current?, counter, reading });
        }
        Some(counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Pid;

    #[test]
    fn counts_are_unpacked_as_they_were_and_a_row_needs_a_scope() {
        let scopes = [Scope::Cpu(1), Scope::Cpu(1), Scope::Process(Pid(9)), Scope::Cpu(1)];
        let row = |(counter, scope)| Row { scope, counter, reading: Reading::exact(7) };
        let counts =
            Counts { elapsed_ns: 5, rows: (0..).zip(scopes).map(row).collect(), ..Counts::default() };
        assert_eq!(PackedCounts::of(&counts).unpack().as_ref(), Some(&counts));
        let mut damaged = PackedCounts::of(&counts);
        damaged.rows.remove(0);
        assert_eq!(damaged.unpack(), None);
    }
}
