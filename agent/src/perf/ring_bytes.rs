//! Finds records in a ring's bytes, and fields in a record's. Pure.

const HEADER_BYTES: usize = 8;

/// 64-bit numbers, read where they lie in the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(pub(crate) &'a [[u8; 8]]);

impl<'a> Words<'a> {
    /// In the order in which the kernel wrote them.
    pub fn iter(self) -> impl ExactSizeIterator<Item = u64> + Clone + use<'a> {
        self.0.iter().copied().map(u64::from_ne_bytes)
    }

    pub(crate) fn get(self, index: usize) -> Option<u64> {
        self.0.get(index).copied().map(u64::from_ne_bytes)
    }
}

/// What is left of a record.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The record's type, its `misc` bits, and its body.
    pub fn of_record(bytes: &'a [u8]) -> Option<(u32, u32, Self)> {
        let mut fields = Self(bytes);
        Some((fields.u32()?, u16::from_ne_bytes(*fields.bytes(4)?.first_chunk()?).into(), fields))
    }

    pub fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.bytes(8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    pub fn words(&mut self, count: u64) -> Option<Words<'a>> {
        Some(Words(self.bytes(count.checked_mul(8)?)?.as_chunks().0))
    }

    pub fn text(&self) -> Option<&'a [u8]> {
        Some(&self.0[..self.0.iter().position(|byte| *byte == 0)?])
    }
}

/// The records that wait in a ring, whose bytes may wrap from its end to its start.
#[derive(Clone, Copy)]
pub struct Backlog<'a>(pub [&'a [u8]; 2]);

impl<'a> Backlog<'a> {
    /// Records are aligned to words, so a word never wraps.
    pub fn word(self, at: usize) -> Option<[u8; 8]> {
        let [first, second] = self.0;
        at.checked_sub(first.len())
            .map_or_else(|| first.get(at..), |at| second.get(at..))?
            .first_chunk()
            .copied()
    }

    /// The length of the first record; `None` if no whole one is waiting.
    pub fn first_length(self) -> Option<usize> {
        let [.., low, high] = self.word(0)?;
        let length = usize::from(u16::from_ne_bytes([low, high]));
        (length >= HEADER_BYTES && length % 8 == 0 && length <= self.0[0].len() + self.0[1].len())
            .then_some(length)
    }

    /// The first `length` bytes, copied only if they wrap.
    pub fn bytes(self, length: usize, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let [first, second] = self.0;
        first.get(..length).unwrap_or_else(|| {
            scratch.clear();
            scratch.extend_from_slice(first);
            scratch.extend_from_slice(&second[..length - first.len()]);
            scratch
        })
    }

    /// Runs of whole records: those before the wrap, the one across it, and those after.
    pub fn unwrapped(self, scratch: &'a mut Vec<u8>) -> [&'a [u8]; 3] {
        let [first, second] = self.0;
        let mut rest = first;
        while let Some(length) = Backlog([rest, &[]]).first_length() {
            rest = &rest[length..];
        }
        let across = Backlog([rest, second]);
        let length = across.first_length().filter(|_| !rest.is_empty()).unwrap_or(0);
        [
            &first[..first.len() - rest.len()],
            across.bytes(length, scratch),
            &second[length.saturating_sub(rest.len())..],
        ]
    }
}
