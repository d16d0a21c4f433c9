//! Spends its time on one line of `checksum`, in iterators that are inlined from the standard library.

use std::hint::black_box;

#[inline(never)]
fn checksum(values: &[u64]) -> u64 {
    let odd = values.iter().copied().map(u64::reverse_bits);
    odd.fold(1, u64::wrapping_mul) // The hot line.
}

fn main() {
    let values: Vec<u64> = (0..10_000).collect();
    for _ in 0..10_000 {
        black_box(checksum(black_box(&values)));
    }
}
