//! Runs each fuzz target on its seeds, and on random changes to them that are the same in every run.
//!
//! `PERFTAP_FUZZ_ROUNDS` sets the number of changed inputs for each target, for a longer run.

use std::{env, fs, panic};

use perftap_common::recording::codec::{self, Frames};
use perftap_common::recording::frame::Frame;

use super::seeds::{FuzzTarget, TARGETS};
use super::windows;

const DEFAULT_ROUNDS: u64 = 100;

/// Numbers at the limits of their types, as LEB128 (which postcard and DWARF use), as fixed-width integers
/// and as text, and then some awkward characters.
const SPECIAL_BYTES: [&[u8]; 14] = [
    b"\0",
    b"\xff\xff\xff\xff\x0f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"0",
    b"4294967295",
    b"18446744073709551615",
    b"1e999",
    b"-",
    b"\n",
    b"\x1b",
    "界".as_bytes(),
];

/// The SplitMix64 generator.
struct Random(u64);

impl Random {
    /// Returns a number from 0 up to `limit`, which is excluded.
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }
}

/// Replaces a random range of `bytes`, which may be empty, with something else.
fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    let start = random.below(bytes.len() + 1);
    let rest = &bytes[start..];
    let special = SPECIAL_BYTES[random.below(SPECIAL_BYTES.len())].to_vec();
    let (length, replacement) = match random.below(6) {
        0 => (1, vec![random.below(256) as u8]),
        1 => (special.len(), special),
        2 => (rest.iter().take_while(|byte| **byte >= 0x80).count() + 1, special),
        3 => (rest.iter().take_while(|byte| byte.is_ascii_digit()).count(), special),
        4 => (random.below(8), Vec::new()),
        _ => (0, bytes[random.below(bytes.len() + 1)..].iter().take(random.below(16)).copied().collect()),
    };
    bytes.splice(start..bytes.len().min(start + length), replacement);
}

/// Runs the target, and leaves the input in a file if it panics.
fn run_or_save(target: &FuzzTarget, input: &[u8]) {
    if panic::catch_unwind(|| (target.run)(input)).is_err() {
        let path =
            env::temp_dir().join(format!("perftap-fuzz-{}-{:08x}", target.name, crc32fast::hash(input)));
        fs::write(&path, input).unwrap();
        panic!("the target `{}` panicked on the input in {}", target.name, path.display());
    }
}

#[test]
fn no_parser_panics_on_changed_inputs() {
    let rounds = env::var("PERFTAP_FUZZ_ROUNDS").map_or(DEFAULT_ROUNDS, |rounds| rounds.parse().unwrap());
    for target in &TARGETS {
        let seeds = (target.seeds)();
        for seed in &seeds {
            run_or_save(target, seed);
        }
        for round in 0..rounds {
            let mut random = Random(round);
            let mut input = seeds[random.below(seeds.len())].clone();
            for _ in 0..=random.below(4) {
                mutate(&mut input, &mut random);
            }
            run_or_save(target, &input);
        }
    }
}

#[test]
fn the_largest_weights_overflow_no_sum() {
    let window = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/golden/mixed/window-0001");
    let mut files = vec![fs::read(format!("{window}/n1.names")).unwrap()];
    for name in ["n1-24851-1.rec", "n2-24854-1.rec"] {
        let original = fs::read(format!("{window}/{name}")).unwrap();
        let mut changed = codec::header();
        for raw in Frames::of(&original).unwrap().flatten() {
            let mut frame = Frame::decode(&raw).unwrap().unwrap();
            if let Frame::Profile(profile) = &mut frame {
                for sample in &mut profile.samples {
                    sample.weight = u64::MAX;
                }
            }
            frame.append_to(&mut changed);
        }
        files.push(changed);
    }
    windows::window(&windows::encode_input("", &files));
}
