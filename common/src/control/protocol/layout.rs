//! The bytes of the board, and how they are read without the lock.
//!
//! A *cell* is a length, a CRC-32 and a postcard payload. The wanted state has two cells. A writer
//! fills the one that is not current and then commits by storing the sequence number, so a writer that
//! dies at any point leaves a whole state. A reader that meets a write finds a wrong checksum, and
//! reads again.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::medium::{CommandWord, Medium, WakeChannel};
use super::slot::Slot;
use super::state::WantedState;
use crate::control::error::{Error, Result};
use crate::control::limits::{MAX_AGENTS, VERSION};
use crate::process::Pid;

/// These bytes and the version after them have the same place in every version of the protocol.
const MAGIC: &[u8; 8] = b"ptapctl\0";

// These are the offsets of the fields of [`Header`].
const VERSION_OFFSET: usize = 8;
const SEQUENCE_OFFSET: usize = 12;
const COMMAND_WAKES_OFFSET: usize = 16;
const ANSWER_WAKES_OFFSET: usize = 20;
const SLOTS_USED_OFFSET: usize = 24;
const WANTS_REGION_SERVERS_OFFSET: usize = 28;
const SYNCED_SEQUENCE_OFFSET: usize = 32;
const KNOWN_VALUE_OFFSET: usize = 36;
const KNOWN_INODE_OFFSET: usize = 40;
const NESTED_RANK_OFFSET: usize = 48;
const HEADER_BYTES: usize = 52;

const WANTED_OFFSET: usize = 4096;
const WANTED_BYTES: usize = 32 * 1024;
const SLOTS_OFFSET: usize = WANTED_OFFSET + 2 * WANTED_BYTES;
const SLOT_BYTES: usize = 1024;

/// A cell begins with its payload's length and checksum.
const CELL_HEAD_BYTES: usize = 8;

/// This many optional fields can be appended to a cell's payload within one version of the protocol.
const MAX_APPENDED_FIELDS: usize = 16;

/// A cell that cannot be read in this many attempts, with a pause after each, is damaged.
const MAX_READ_ATTEMPTS: usize = 100;

/// Returns where a channel's futex is on the board.
pub fn futex_offset(channel: WakeChannel) -> usize {
    match channel {
        WakeChannel::Command => COMMAND_WAKES_OFFSET,
        WakeChannel::Answer => ANSWER_WAKES_OFFSET,
    }
}

/// The fixed fields at the start of the board.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The sequence number of the current wanted state.
    pub sequence: u32,
    /// The count of [`WakeChannel::Command`].
    pub command_wakes: u32,
    /// The count of [`WakeChannel::Answer`].
    pub answer_wakes: u32,
    /// Whether some thread has regions, and so needs the agents to start their region servers.
    pub wants_region_servers: bool,
    /// The number of slots that have ever had an agent.
    pub slots_used: usize,
    /// The pid of the last rank that has joined below an agent which takes itself for a rank. When it
    /// changes, each rank's agent checks whether its own process is really a launcher.
    pub nested_rank: u32,
    /// The sequence number of the last state that the command word has been brought in step with.
    pub(super) synced_sequence: u32,
    /// The command word at that time. Any other value in the word is a bare command.
    pub(super) known_word: CommandWord,
}

/// The outcome of one attempt to read a cell.
enum Cell<T> {
    Empty,
    Torn,
    Valid(T),
}

/// Holds the board's lock until it is dropped. The writes that need the lock take this as proof.
pub(super) struct Locked<'a, M: Medium>(&'a M);

impl<M: Medium> Drop for Locked<'_, M> {
    fn drop(&mut self) {
        self.0.unlock();
    }
}

/// Reads and writes the board's fields, and knows nothing of their meaning.
pub(super) struct Layout<M> {
    pub medium: M,
}

impl<M: Medium> Layout<M> {
    /// Takes the lock. Fails with [`Error::Gone`] if the last agent has removed the board meanwhile.
    pub fn lock(&self) -> Result<Locked<'_, M>> {
        self.medium.lock()?;
        let locked = Locked(&self.medium);
        if self.medium.is_unlinked() { Err(Error::Gone) } else { Ok(locked) }
    }

    /// Reads the header. A board that is not ready yet gives [`Error::Gone`], not a wrong version.
    pub fn read_header(&self) -> Result<Header> {
        let mut bytes = [0; HEADER_BYTES];
        self.medium.read(0, &mut bytes)?;
        if bytes[..MAGIC.len()] != *MAGIC {
            return Err(Error::Gone);
        }
        let number_at = |offset: usize| u32::from_ne_bytes(array_at(&bytes, offset));
        if number_at(VERSION_OFFSET) != VERSION {
            return Err(Error::Version(number_at(VERSION_OFFSET)));
        }
        Ok(Header {
            sequence: number_at(SEQUENCE_OFFSET),
            command_wakes: number_at(COMMAND_WAKES_OFFSET),
            answer_wakes: number_at(ANSWER_WAKES_OFFSET),
            slots_used: (number_at(SLOTS_USED_OFFSET) as usize).min(MAX_AGENTS),
            wants_region_servers: number_at(WANTS_REGION_SERVERS_OFFSET) != 0,
            nested_rank: number_at(NESTED_RANK_OFFSET),
            synced_sequence: number_at(SYNCED_SEQUENCE_OFFSET),
            known_word: CommandWord {
                value: number_at(KNOWN_VALUE_OFFSET),
                inode: u64::from_ne_bytes(array_at(&bytes, KNOWN_INODE_OFFSET)),
            },
        })
    }

    pub fn read_wanted(&self) -> Result<WantedState> {
        for _ in 0..MAX_READ_ATTEMPTS {
            let sequence = self.read_header()?.sequence;
            // The cell may already hold the state of two commands later, which is not committed yet.
            if let Cell::Valid(wanted) =
                self.read_cell::<WantedState>(wanted_offset(sequence), WANTED_BYTES)?
                && wanted.sequence == sequence
            {
                return Ok(wanted);
            }
            self.medium.pause();
        }
        Err(Error::Damaged)
    }

    /// Returns `None` for a free slot.
    pub fn read_slot(&self, index: usize) -> Result<Option<Slot>> {
        for _ in 0..MAX_READ_ATTEMPTS {
            match self.read_cell(slot_offset(index), SLOT_BYTES)? {
                Cell::Valid(slot) => return Ok(Some(slot)),
                Cell::Empty => return Ok(None),
                Cell::Torn => self.medium.pause(),
            }
        }
        Err(Error::Damaged)
    }

    pub fn write_slot(&self, index: usize, slot: &Slot) -> Result<()> {
        self.write_cell(slot_offset(index), SLOT_BYTES, slot)
    }

    pub fn free_slot(&self, index: usize) -> Result<()> {
        self.medium.write(slot_offset(index), &[0; CELL_HEAD_BYTES])
    }

    pub fn set_wants_region_servers(&self) -> Result<()> {
        self.medium.write(WANTS_REGION_SERVERS_OFFSET, &1_u32.to_ne_bytes())
    }

    pub fn set_nested_rank(&self, pid: Pid) -> Result<()> {
        self.medium.write(NESTED_RANK_OFFSET, &pid.0.to_ne_bytes())
    }

    pub fn set_slots_used(&self, _: &Locked<'_, M>, used: usize) -> Result<()> {
        self.medium.write(SLOTS_USED_OFFSET, &(used as u32).to_ne_bytes())
    }

    /// Records, in one write, that the command word is `word` as of the state `sequence`.
    pub fn set_known_word(&self, _: &Locked<'_, M>, sequence: u32, word: CommandWord) -> Result<()> {
        let fields = [&sequence.to_ne_bytes()[..], &word.value.to_ne_bytes(), &word.inode.to_ne_bytes()];
        self.medium.write(SYNCED_SEQUENCE_OFFSET, &fields.concat())
    }

    /// Makes `wanted` the current state.
    pub fn commit(&self, _: &Locked<'_, M>, wanted: &WantedState) -> Result<()> {
        self.write_cell(wanted_offset(wanted.sequence), WANTED_BYTES, wanted)?;
        self.medium.write(SEQUENCE_OFFSET, &wanted.sequence.to_ne_bytes())
    }

    /// Erases the board, has `fill` write it, and only then marks it as ready.
    pub fn format(&self, _: &Locked<'_, M>, fill: impl FnOnce() -> Result<()>) -> Result<()> {
        self.medium.reset(SLOTS_OFFSET)?;
        fill()?;
        self.medium.write(VERSION_OFFSET, &VERSION.to_ne_bytes())?;
        self.medium.write(0, MAGIC)
    }

    fn write_cell(&self, offset: usize, capacity: usize, value: &impl Serialize) -> Result<()> {
        let payload = postcard::to_stdvec(value).map_err(|_| Error::TooLarge)?;
        if CELL_HEAD_BYTES + payload.len() > capacity {
            return Err(Error::TooLarge);
        }
        let head = [(payload.len() as u32).to_ne_bytes(), crc32fast::hash(&payload).to_ne_bytes()];
        self.medium.write(offset, &[head.as_flattened(), &payload].concat())
    }

    fn read_cell<T: DeserializeOwned>(&self, offset: usize, capacity: usize) -> Result<Cell<T>> {
        // Nearly every cell fits in this first read.
        let mut bytes = vec![0; SLOT_BYTES];
        self.medium.read(offset, &mut bytes)?;
        let end = CELL_HEAD_BYTES.saturating_add(u32::from_ne_bytes(array_at(&bytes, 0)) as usize);
        if end == CELL_HEAD_BYTES {
            return Ok(Cell::Empty);
        }
        if bytes.len() < end && end <= capacity {
            bytes.resize(end, 0);
            self.medium.read(offset, &mut bytes)?;
        }
        let checksum = u32::from_ne_bytes(array_at(&bytes, 4));
        let Some(payload) = bytes.get(CELL_HEAD_BYTES..end) else { return Ok(Cell::Torn) };
        if crc32fast::hash(payload) != checksum {
            return Ok(Cell::Torn);
        }
        // The zeros decode as `None` for the fields that an older release did not write.
        let padded = [payload, &[0; MAX_APPENDED_FIELDS]].concat();
        Ok(postcard::from_bytes(&padded).map_or(Cell::Torn, Cell::Valid))
    }
}

fn wanted_offset(sequence: u32) -> usize {
    WANTED_OFFSET + (sequence % 2) as usize * WANTED_BYTES
}

fn slot_offset(index: usize) -> usize {
    SLOTS_OFFSET + index * SLOT_BYTES
}

fn array_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}
