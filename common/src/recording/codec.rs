//! Encodes and decodes the container: a file header, and then recording frames that each carry a
//! checksum, a length and a kind. It does not know what any kind means.

use std::io::{self, BufRead, Read};

use serde::Serialize;

pub const MAGIC: &[u8; 8] = b"PERFTAP\0";
pub const VERSION: u32 = 2;

/// The magic and the version.
const FILE_HEADER_BYTES: usize = MAGIC.len() + 4;
/// The checksum (4 bytes), the payload's length (4) and the kind (1).
const FRAME_HEAD_BYTES: usize = 9;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("it ends within its header")]
    Short,
    #[error("it does not begin as a perftap recording does")]
    Foreign,
    #[error("it has format version {0}, and this perftap reads up to {VERSION}; upgrade perftap")]
    Version(u32),
}

/// Returns the bytes that every file begins with.
pub fn header() -> Vec<u8> {
    [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat()
}

/// Appends one frame: checksum, length, kind, payload. The checksum covers the other three.
pub fn append(file: &mut Vec<u8>, kind: u8, payload: &impl Serialize) {
    let start = file.len();
    file.extend([0; FRAME_HEAD_BYTES]);
    postcard::to_io(payload, &mut *file).expect("a vector takes any payload");
    let frame = &mut file[start..];
    let length = (frame.len() - FRAME_HEAD_BYTES) as u32;
    frame[4..8].copy_from_slice(&length.to_le_bytes());
    frame[8] = kind;
    let checksum = crc32fast::hash(&frame[4..]);
    frame[..4].copy_from_slice(&checksum.to_le_bytes());
}

/// The reason why a file cannot be read to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The last frame is incomplete, as when its writer died or is still writing.
    Torn { offset: usize },
    /// A frame fails its checksum, cannot be decoded, or refers to something that is missing.
    Damaged { offset: usize },
}

/// An iterator over the frames of a file, which ends at the first flaw.
pub struct Frames<'a> {
    file: &'a [u8],
    offset: usize,
}

/// A frame whose checksum is right, and whose payload is not yet decoded.
pub struct RawFrame<'a> {
    pub offset: usize,
    pub kind: u8,
    pub payload: &'a [u8],
}

impl<'a> Frames<'a> {
    pub fn of(file: &'a [u8]) -> Result<Self, HeaderError> {
        if !MAGIC.starts_with(&file[..file.len().min(MAGIC.len())]) {
            return Err(HeaderError::Foreign);
        }
        match le_u32(file, MAGIC.len()).ok_or(HeaderError::Short)? {
            1..=VERSION => Ok(Self { file, offset: FILE_HEADER_BYTES }),
            other => Err(HeaderError::Version(other)),
        }
    }

    pub fn version(&self) -> u32 {
        le_u32(self.file, MAGIC.len()).expect("`of` has read it")
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Result<RawFrame<'a>, Flaw>;

    fn next(&mut self) -> Option<Self::Item> {
        let offset = std::mem::replace(&mut self.offset, self.file.len());
        let rest = self.file.get(offset..).filter(|rest| !rest.is_empty())?;
        let whole =
            le_u32(rest, 4).and_then(|length| rest.get(..FRAME_HEAD_BYTES.checked_add(length as usize)?));
        let Some(frame) = whole else { return Some(Err(Flaw::Torn { offset })) };
        if le_u32(frame, 0) != Some(crc32fast::hash(&frame[4..])) {
            return Some(Err(Flaw::Damaged { offset }));
        }
        self.offset = offset + frame.len();
        Some(Ok(RawFrame { offset, kind: frame[8], payload: &frame[FRAME_HEAD_BYTES..] }))
    }
}

impl<'a> RawFrame<'a> {
    /// Decodes the payload. Trailing bytes are ignored, because a later version may have added fields.
    pub fn decode<T: serde::Deserialize<'a>>(&self) -> Result<T, Flaw> {
        postcard::from_bytes(self.payload).map_err(|_| Flaw::Damaged { offset: self.offset })
    }
}

/// Finds the first flaw of a file of `length` bytes that has a header, without holding any frame in memory.
pub fn first_flaw(mut file: impl BufRead, length: u64) -> io::Result<Option<Flaw>> {
    let mut offset = FILE_HEADER_BYTES;
    file.read_exact(&mut [0; FILE_HEADER_BYTES])?;
    while (offset as u64) < length {
        let Some(room) = (length - offset as u64).checked_sub(FRAME_HEAD_BYTES as u64) else {
            return Ok(Some(Flaw::Torn { offset }));
        };
        let mut head = [0; FRAME_HEAD_BYTES];
        file.read_exact(&mut head)?;
        let Some(payload_bytes) = le_u32(&head, 4).filter(|bytes| u64::from(*bytes) <= room) else {
            return Ok(Some(Flaw::Torn { offset }));
        };
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&head[4..]);
        let mut payload = file.by_ref().take(payload_bytes.into());
        while let chunk @ [_, ..] = payload.fill_buf()? {
            checksum.update(chunk);
            let used = chunk.len();
            payload.consume(used);
        }
        if le_u32(&head, 0) != Some(checksum.finalize()) {
            return Ok(Some(Flaw::Damaged { offset }));
        }
        offset += FRAME_HEAD_BYTES + payload_bytes as usize;
    }
    Ok(None)
}

fn le_u32(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_readers_find_the_same_flaw() {
        let mut sound = header();
        for payload in ["", "short", "longer than the buffer"] {
            append(&mut sound, 4, &payload);
        }
        for at in header().len()..=sound.len() {
            let mut flipped = [&sound[..], &[0; 20]].concat();
            flipped[at] ^= 1;
            for file in [&sound[..at], &flipped] {
                let streamed = first_flaw(io::BufReader::with_capacity(8, file), file.len() as u64).unwrap();
                assert_eq!(streamed, Frames::of(file).unwrap().find_map(Result::err));
            }
        }
    }
}
