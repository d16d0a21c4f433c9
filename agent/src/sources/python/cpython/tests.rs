//! Checks the decoders on known bytes and on random ones. The suite reads real interpreters.

use perftap_common::process::{Pid, Tid};
use proptest::prelude::*;

use super::layout::{DEBUG_OFFSET_WORDS, KNOWN_VERSIONS, Layout};
use super::lines::line_at;
use super::{FrameReader, Interpreter};
use crate::kernel::Kernel;
use crate::perf::record::Task;

#[test]
fn each_format_of_line_table_gives_the_same_lines() {
    // Two instructions are on line 11, one is on line 211, one has no line, and one is on line 10.
    let tables: [(u8, &[u8]); 3] = [
        (9, &[0, 1, 4, 127, 0, 73, 4, 0x81, 0, 0xb6]),
        (10, &[4, 1, 0, 127, 2, 73, 2, 0x80, 0, 0x81, 2, 0xb6]),
        (11, &[0xd9, 4, 9, 0xe8, 0x50, 6, 0xf8, 0xf0, 0x53, 6, 0, 1, 1]),
    ];
    for (minor, table) in tables {
        let lines = [0, 2, 4, 6, 8].map(|offset| line_at(minor, table, 10, offset));
        assert_eq!(lines, [11, 11, 211, 211, 10], "3.{minor}");
    }
}

#[test]
fn only_known_versions_have_a_layout() {
    let described = [0; DEBUG_OFFSET_WORDS];
    let known: Vec<u8> = (0..=20).filter(|minor| Layout::of(*minor, Some(&described)).is_some()).collect();
    assert_eq!(known, [9, 10, 11, 12, 13, 14]);
    assert_eq!(Layout::of(13, None), None);
}

/// A process that has the same words at every multiple of their length.
struct Repeating(Vec<u64>);

impl Kernel for Repeating {
    fn read_memory(&self, _: Pid, addresses: &[u64], into: &mut [u8]) -> nix::Result<usize> {
        let length = into.len() / addresses.len();
        for (address, piece) in addresses.iter().zip(into.chunks_mut(length)) {
            for (index, byte) in piece.iter_mut().enumerate() {
                let position = (*address as usize).wrapping_add(index);
                *byte = self.0[position / 8 % self.0.len()].to_ne_bytes()[position % 8];
            }
        }
        Ok(into.len())
    }
}

proptest! {
    #![proptest_config(crate::testing::properties::seeded())]

    #[test]
    fn any_line_table_gives_a_line(minor in KNOWN_VERSIONS, table: Vec<u8>, first_line in 1_u32.., offset: u32) {
        prop_assert!(line_at(minor, &table, first_line, offset) > 0);
    }

    /// Most words are small multiples of 8, which pass for pointers, sizes, states of strings and the thread's id.
    #[test]
    fn any_memory_gives_a_bounded_stack_or_none(
        minor in KNOWN_VERSIONS,
        is_free_threaded: bool,
        words in prop::collection::vec(prop_oneof![6 => Just(8), 3 => (0..9_u64).prop_map(|n| 8 * n), 1 => any::<u64>()], 1..64),
    ) {
        let mut described = [8; DEBUG_OFFSET_WORDS];
        described[2] = is_free_threaded.into();
        let layout = Layout::of(minor, Some(&described)).unwrap();
        let interpreter = Interpreter { layout, ..Interpreter::example() };
        let mut reader = FrameReader::new(Box::leak(Box::new(Repeating(words))));
        let stack = reader.read(Task { pid: Pid::current(), tid: Tid(8) }, &interpreter);
        prop_assert!(stack.is_none_or(|stack| stack.frames.len() <= 1024));
    }
}
