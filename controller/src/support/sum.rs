//! Adds up numbers that come from a file, which may be damaged and so may hold any value.

/// Returns the sum of `values`, or `u64::MAX` if it would overflow.
pub fn saturating_sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// Adds `value` to `sum`, which stops at `u64::MAX`.
pub fn add_to(sum: &mut u64, value: u64) {
    *sum = sum.saturating_add(value);
}
