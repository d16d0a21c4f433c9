//! Stores a region's name in shared memory, and hashes it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Longer names are truncated.
pub const MAX_NAME_BYTES: usize = 255;

/// A name in shared memory: one byte of length, followed by the name's bytes.
///
/// The agent may read a name while its thread replaces it, so every access must be atomic. The bytes are
/// grouped into words, because a store for each byte would make entering a region slower.
#[repr(C)]
pub struct AtomicName([AtomicU64; (1 + MAX_NAME_BYTES) / 8]);

const _: () = assert!(size_of::<AtomicName>() == 256);

impl AtomicName {
    /// Replaces the name. This makes no call, since most names are too short to be worth a `memcpy`.
    #[inline(always)]
    pub fn store(&self, name: &[u8]) {
        let length = if name.len() < MAX_NAME_BYTES { name.len() } else { MAX_NAME_BYTES };
        let name = &name[..length];
        let head = if let (Some(first), Some(last)) = (name.first_chunk(), name.last_chunk()) {
            // The first word holds seven bytes of the name, and each later word the next eight.
            let (mut rest, mut index) = (&name[7..], 1);
            while let Some((chunk, after)) = rest.split_first_chunk() {
                self.store_word(index, u64::from_le_bytes(*chunk));
                (rest, index) = (after, index + 1);
            }
            // The last word is read from the name's end, and shifted to drop what is stored already.
            self.store_word(length / 8, u64::from_le_bytes(*last) >> (8 * (7 - length % 8)));
            u64::from_le_bytes(*first)
        } else if let (Some(first), Some(last)) = (name.first_chunk(), name.last_chunk()) {
            // Two overlapping reads of four bytes cover a name of four to seven.
            u64::from(u32::from_le_bytes(*first)) | u64::from(u32::from_le_bytes(*last)) << (8 * (length - 4))
        } else {
            match *name {
                [] => 0,
                [a] => a.into(),
                [a, b] => u16::from_le_bytes([a, b]).into(),
                [a, b, c, ..] => u32::from_le_bytes([a, b, c, 0]).into(),
            }
        };
        self.store_word(0, head << 8 | length as u64);
    }

    #[inline(always)]
    fn store_word(&self, index: usize, word: u64) {
        self.0[index].store(word.to_le(), Relaxed);
    }

    /// Returns the name. If it is being replaced, the result may mix the old one and the new.
    pub fn load(&self) -> Vec<u8> {
        let mut bytes = self.0.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
        let length = bytes.next().unwrap_or(0);
        bytes.take(length.into()).collect()
    }
}

/// Returns the FNV-1a hash of a name, which is the same in every build.
pub fn hash(name: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    name.iter().take(MAX_NAME_BYTES).fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_any_length_is_stored_as_its_length_and_its_bytes() {
        let stored = AtomicName([const { AtomicU64::new(u64::MAX) }; 32]);
        for length in (0..300).rev() {
            let name: Vec<u8> = (0..length).map(|index| (index * 7 + length) as u8).collect();
            let kept = &name[..length.min(MAX_NAME_BYTES)];
            stored.store(&name);
            let memory: Vec<u8> = stored.0.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
            assert_eq!((usize::from(memory[0]), &memory[1..=kept.len()]), (kept.len(), kept));
            assert_eq!(stored.load(), kept);
        }
    }
}
