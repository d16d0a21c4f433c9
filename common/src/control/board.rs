//! The board's layout, and reading it without a lock.
//!
//! The wanted state has two cells. A writer fills the one that is not current and then commits by
//! storing the sequence number, so dying at any point leaves a whole state. Every cell has a
//! checksum, so a reader that a writer overtakes reads again.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Bell, Error, Medium, Result, Slot, Wanted, Word};
use crate::process::Pid;

pub const VERSION: u32 = 1;
pub const MAX_AGENTS: usize = 4096;

/// With the version after it, this stays in place in every version of the protocol.
const MAGIC: &[u8; 8] = b"ptapctl\0";

const VERSION_AT: usize = 8;
const SEQUENCE_AT: usize = 12;
const COMMAND_BELL_AT: usize = 16;
const ANSWER_BELL_AT: usize = 20;
const SLOTS_USED_AT: usize = 24;
/// Not 0 once a thread has regions, and so wants the agents to open their desks.
const DESKS_AT: usize = 28;
/// The sequence number that the word is in step with, then the word's value and file.
const KNOWN_AT: usize = 32;
/// The pid of the last rank that has joined below an agent which takes itself for a rank.
const NESTED_RANK_AT: usize = 48;
const HEADER_BYTES: usize = 52;

const WANTED_AT: usize = 4096;
const WANTED_BYTES: usize = 32 * 1024;
const SLOTS_AT: usize = WANTED_AT + 2 * WANTED_BYTES;
const SLOT_BYTES: usize = 1024;

/// A cell begins with its payload's length and checksum.
const CELL_HEAD_BYTES: usize = 8;

/// This many optional fields can be appended to what a cell holds, within one version of the protocol.
const LATER_FIELDS: usize = 16;

/// A cell that fails this often, with a pause each time, is really damaged.
const READ_ATTEMPTS: usize = 100;

impl Bell {
    pub(super) fn offset(self) -> usize {
        match self {
            Self::Command => COMMAND_BELL_AT,
            Self::Answer => ANSWER_BELL_AT,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub sequence: u32,
    pub command_bell: u32,
    pub answer_bell: u32,
    pub wants_desks: bool,
    pub slots_used: usize,
    /// A change asks each rank's agent to see whether its process is really a launcher.
    pub nested_rank: u32,
    pub(super) settled: u32,
    pub(super) known: Word,
}

/// A session's board, as one process sees it.
pub struct Board<M> {
    pub medium: M,
}

/// Proof that the board's lock is held.
pub(super) struct Locked<'a, M: Medium>(&'a M);

impl<M: Medium> Drop for Locked<'_, M> {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

impl<M: Medium> Board<M> {
    pub fn new(medium: M) -> Self {
        Self { medium }
    }

    /// Fails with [`Error::Gone`] if the last one out removed the board before we got the lock.
    pub(super) fn lock(&self) -> Result<Locked<'_, M>> {
        self.medium.lock()?;
        let locked = Locked(&self.medium);
        if self.medium.is_unlinked() { Err(Error::Gone) } else { Ok(locked) }
    }

    /// A board that is not ready yet is [`Error::Gone`], not a wrong version.
    pub fn header(&self) -> Result<Header> {
        let mut bytes = [0; HEADER_BYTES];
        self.medium.read(0, &mut bytes)?;
        if bytes[..MAGIC.len()] != *MAGIC {
            return Err(Error::Gone);
        }
        let number = |at: usize| u32::from_ne_bytes(array_at(&bytes, at));
        if number(VERSION_AT) != VERSION {
            return Err(Error::Version(number(VERSION_AT)));
        }
        Ok(Header {
            sequence: number(SEQUENCE_AT),
            command_bell: number(COMMAND_BELL_AT),
            answer_bell: number(ANSWER_BELL_AT),
            slots_used: (number(SLOTS_USED_AT) as usize).min(MAX_AGENTS),
            wants_desks: number(DESKS_AT) != 0,
            nested_rank: number(NESTED_RANK_AT),
            settled: number(KNOWN_AT),
            known: Word {
                value: number(KNOWN_AT + 4),
                file: u64::from_ne_bytes(array_at(&bytes, KNOWN_AT + 8)),
            },
        })
    }

    pub fn wanted(&self) -> Result<Wanted> {
        for _ in 0..READ_ATTEMPTS {
            let sequence = self.header()?.sequence;
            // The cell may be two commands ahead already, and not yet committed.
            if let Cell::Holds(wanted) = self.read_cell::<Wanted>(wanted_at(sequence), WANTED_BYTES)?
                && wanted.sequence == sequence
            {
                return Ok(wanted);
            }
            self.medium.pause();
        }
        Err(Error::Damaged)
    }

    pub fn ask_for_desks(&self) -> Result<()> {
        self.medium.write(DESKS_AT, &1_u32.to_ne_bytes())?;
        self.medium.ring(Bell::Command);
        Ok(())
    }

    pub fn announce_nested_rank(&self, pid: Pid) -> Result<()> {
        self.medium.write(NESTED_RANK_AT, &pid.0.to_ne_bytes())?;
        self.medium.ring(Bell::Command);
        Ok(())
    }

    /// `None` for a free slot.
    pub(super) fn slot(&self, index: usize) -> Result<Option<Slot>> {
        for _ in 0..READ_ATTEMPTS {
            match self.read_cell(slot_at(index), SLOT_BYTES)? {
                Cell::Holds(slot) => return Ok(Some(slot)),
                Cell::Empty => return Ok(None),
                Cell::Torn => self.medium.pause(),
            }
        }
        Err(Error::Damaged)
    }

    pub(super) fn write_slot(&self, index: usize, slot: Option<&Slot>) -> Result<()> {
        match slot {
            Some(slot) => self.write_cell(slot_at(index), SLOT_BYTES, slot),
            None => self.medium.write(slot_at(index), &[0; CELL_HEAD_BYTES]),
        }
    }

    pub(super) fn set_slots_used(&self, _: &Locked<'_, M>, used: usize) -> Result<()> {
        self.medium.write(SLOTS_USED_AT, &(used as u32).to_ne_bytes())
    }

    pub(super) fn commit(&self, _: &Locked<'_, M>, wanted: &Wanted) -> Result<()> {
        self.write_cell(wanted_at(wanted.sequence), WANTED_BYTES, wanted)?;
        self.medium.write(SEQUENCE_AT, &wanted.sequence.to_ne_bytes())
    }

    /// Notes that the word, as of command `sequence`, is `known`.
    pub(super) fn remember(&self, _: &Locked<'_, M>, sequence: u32, known: Word) -> Result<()> {
        let bytes = [&sequence.to_ne_bytes()[..], &known.value.to_ne_bytes(), &known.file.to_ne_bytes()];
        self.medium.write(KNOWN_AT, &bytes.concat())
    }

    /// Wipes the board, has `fill` write it, and only then declares it ready.
    pub(super) fn format(&self, _: &Locked<'_, M>, fill: impl FnOnce() -> Result<()>) -> Result<()> {
        self.medium.reset(SLOTS_AT)?;
        fill()?;
        self.medium.write(VERSION_AT, &VERSION.to_ne_bytes())?;
        self.medium.write(0, MAGIC)
    }

    fn write_cell(&self, at: usize, room: usize, value: &impl Serialize) -> Result<()> {
        let payload = postcard::to_stdvec(value).map_err(|_| Error::TooLarge)?;
        if CELL_HEAD_BYTES + payload.len() > room {
            return Err(Error::TooLarge);
        }
        let head = [(payload.len() as u32).to_ne_bytes(), crc32fast::hash(&payload).to_ne_bytes()];
        self.medium.write(at, &[head.as_flattened(), &payload].concat())
    }

    fn read_cell<T: DeserializeOwned>(&self, at: usize, room: usize) -> Result<Cell<T>> {
        // Nearly every cell fits the first read.
        let mut bytes = vec![0; SLOT_BYTES];
        self.medium.read(at, &mut bytes)?;
        let end = CELL_HEAD_BYTES.saturating_add(u32::from_ne_bytes(array_at(&bytes, 0)) as usize);
        if end == CELL_HEAD_BYTES {
            return Ok(Cell::Empty);
        }
        if (bytes.len() + 1..=room).contains(&end) {
            bytes.resize(end, 0);
            self.medium.read(at, &mut bytes)?;
        }
        let checksum = u32::from_ne_bytes(array_at(&bytes, 4));
        let payload = bytes.get(CELL_HEAD_BYTES..end).filter(|payload| crc32fast::hash(payload) == checksum);
        // Zeros read as `None` for the fields that an older version did not write.
        let padded = payload.map(|payload| [payload, &[0; LATER_FIELDS]].concat());
        Ok(padded.and_then(|payload| postcard::from_bytes(&payload).ok()).map_or(Cell::Torn, Cell::Holds))
    }
}

enum Cell<T> {
    Empty,
    Torn,
    Holds(T),
}

fn wanted_at(sequence: u32) -> usize {
    WANTED_AT + (sequence % 2) as usize * WANTED_BYTES
}

fn slot_at(index: usize) -> usize {
    SLOTS_AT + index * SLOT_BYTES
}

fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}
