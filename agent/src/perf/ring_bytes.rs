//! Finds the records in a ring's bytes, and the fields in a record's. This file does no I/O.

/// The size of `perf_event_header`.
const HEADER_BYTES: usize = 8;

/// A sequence of 64-bit numbers that is read in place, in the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(pub(crate) &'a [[u8; 8]]);

impl<'a> Words<'a> {
    /// Returns the numbers in the order in which the kernel wrote them.
    pub fn iter(self) -> impl ExactSizeIterator<Item = u64> + Clone + use<'a> {
        self.0.iter().copied().map(u64::from_ne_bytes)
    }

    pub(crate) fn get(self, index: usize) -> Option<u64> {
        self.0.get(index).copied().map(u64::from_ne_bytes)
    }
}

/// A record, split into the fields of its `perf_event_header` and its body.
pub struct RecordParts<'a> {
    /// The record's `PERF_RECORD_*` type.
    pub kind: u32,
    /// Its `PERF_RECORD_MISC_*` bits.
    pub misc: u32,
    pub body: FieldReader<'a>,
}

impl<'a> RecordParts<'a> {
    #[inline]
    pub fn of(record: &'a [u8]) -> Option<Self> {
        let mut reader = FieldReader(record);
        let kind = reader.u32()?;
        let misc_and_size = reader.bytes(4)?;
        Some(Self { kind, misc: u16::from_ne_bytes(*misc_and_size.first_chunk()?).into(), body: reader })
    }
}

/// The unread rest of a record. Each method returns `None` if the record is too short.
pub struct FieldReader<'a>(pub &'a [u8]);

impl<'a> FieldReader<'a> {
    #[inline]
    pub fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.bytes(8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    pub fn words(&mut self, count: u64) -> Option<Words<'a>> {
        Some(Words(self.bytes(count.checked_mul(8)?)?.as_chunks().0))
    }

    /// Returns the bytes up to the next NUL, without consuming them.
    pub fn c_string(&self) -> Option<&'a [u8]> {
        Some(&self.0[..self.0.iter().position(|byte| *byte == 0)?])
    }
}

/// The unread records of a ring: the bytes up to its end, and those that have wrapped to its start.
#[derive(Clone, Copy)]
pub struct Backlog<'a>(pub [&'a [u8]; 2]);

impl<'a> Backlog<'a> {
    /// Returns the word at `offset`. Records are aligned to words, so a word never wraps.
    #[inline]
    pub fn word(self, offset: usize) -> Option<[u8; 8]> {
        let [first, second] = self.0;
        let bytes = match offset.checked_sub(first.len()) {
            Some(offset_in_second) => second.get(offset_in_second..)?,
            None => first.get(offset..)?,
        };
        bytes.first_chunk().copied()
    }

    /// Returns the length of the first record, or `None` if no complete record is there.
    #[inline]
    pub fn first_length(self) -> Option<usize> {
        let [.., low, high] = self.word(0)?;
        let length = usize::from(u16::from_ne_bytes([low, high]));
        (length >= HEADER_BYTES && length % 8 == 0 && length <= self.0[0].len() + self.0[1].len())
            .then_some(length)
    }

    /// Returns the first `length` bytes. They are copied to `scratch` only if they wrap.
    #[inline]
    pub fn bytes(self, length: usize, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let [first, second] = self.0;
        if let Some(bytes) = first.get(..length) {
            return bytes;
        }
        scratch.clear();
        scratch.extend_from_slice(first);
        scratch.extend_from_slice(&second[..length - first.len()]);
        scratch
    }

    /// Returns the backlog without its first `length` bytes.
    #[inline]
    pub fn skip(self, length: usize) -> Self {
        let [first, second] = self.0;
        Self(match first.get(length..) {
            Some(rest) => [rest, second],
            None => [&second[length - first.len()..], &[]],
        })
    }

    /// Returns three runs of complete records: those before the wrap, the one across it, and those after it.
    /// Only the middle one is copied, to `scratch`.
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
