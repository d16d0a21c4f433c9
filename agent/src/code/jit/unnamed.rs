//! Keeps the sampled addresses of one process that wait for a name, and notices when their code is replaced.
//!
//! A perf map has no times, and the JVM's lists only what is there when it is written. So each address keeps
//! the bytes that were around it at its first sample. They stay in the agent's memory.

use perftap_common::process::Pid;
use perftap_common::recording::frame::GeneratedCode;

use crate::code::process_memory::ProcessMemory;
use crate::proc::Address;

/// The aligned block of this length is kept of an address's code.
const BLOCK_BYTES: usize = 32;
const PAGE_BYTES: usize = 4096;

/// With a jitdump, a sampled address is checked for new code this often.
const CHECK_INTERVAL_NS: u64 = 100_000_000;
/// If the memory cannot be read, the address is instead taken to have new code this often.
const BLIND_INTERVAL_NS: u64 = 1_000_000_000;

type Block = [u8; BLOCK_BYTES];

pub struct UnnamedAddress {
    pub code: GeneratedCode,
    /// This is `None` if the process's memory could not be read.
    block: Option<Block>,
    checked_ns: u64,
}

/// What the process's memory says about an address's code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Same,
    Replaced,
    Unknown,
}

impl UnnamedAddress {
    /// Whether the code could be read when it was sampled, so that its replacement can be noticed.
    pub fn is_checkable(&self) -> bool {
        self.block.is_some()
    }

    /// Compares the code with what is there now.
    pub fn check(&self, memory: &mut ProcessMemory) -> Check {
        self.compare(read_block(memory, self.code.pid, self.code.address).as_ref())
    }

    fn compare(&self, now: Option<&Block>) -> Check {
        let (Some(before), Some(now)) = (&self.block, now) else { return Check::Unknown };
        // A runtime patches calls and constants in code that stays the same function.
        let changed = before.iter().zip(now).filter(|(before, now)| before != now).count();
        if changed <= BLOCK_BYTES / 2 { Check::Same } else { Check::Replaced }
    }

    /// Whether a sample at `time_ns` is in the very code that the first one was in.
    fn is_current(&mut self, time_ns: u64, memory: &mut ProcessMemory) -> bool {
        if time_ns < self.checked_ns + CHECK_INTERVAL_NS {
            return true;
        }
        self.checked_ns = time_ns;
        match read_block(memory, self.code.pid, self.code.address) {
            None => time_ns < self.code.time_ns + BLIND_INTERVAL_NS,
            now => now == self.block,
        }
    }
}

fn read_block(memory: &mut ProcessMemory, pid: Pid, address: u64) -> Option<Block> {
    let length = BLOCK_BYTES as u64;
    memory.read(pid, Address(address - address % length), length)?.try_into().ok()
}

#[derive(Default)]
pub struct UnnamedAddresses {
    /// These are in the order of their addresses, and then of their times.
    pub entries: Vec<UnnamedAddress>,
    /// The address at which the search for replaced code goes on.
    next_to_check: u64,
}

impl UnnamedAddresses {
    /// Returns the entry for a sample, if there is one. With `has_jitdump`, new code at an address needs an entry
    /// of its own, because the jitdump can name each by its time.
    pub fn find(
        &mut self,
        sample: GeneratedCode,
        has_jitdump: bool,
        memory: &mut ProcessMemory,
    ) -> Option<GeneratedCode> {
        let index = self.end_of(sample.address).checked_sub(1)?;
        let latest = &mut self.entries[index];
        let is_found = latest.code.address == sample.address
            && (!has_jitdump || latest.is_current(sample.time_ns, memory));
        is_found.then_some(latest.code)
    }

    pub fn add(&mut self, code: GeneratedCode, memory: &mut ProcessMemory) {
        let block = read_block(memory, code.pid, code.address);
        self.entries
            .insert(self.end_of(code.address), UnnamedAddress { code, block, checked_ns: code.time_ns });
    }

    /// Returns the index after the last entry of `address`.
    fn end_of(&self, address: u64) -> usize {
        self.entries.partition_point(|entry| entry.code.address <= address)
    }

    /// Reads up to `pages` pages of code, from where the last call has stopped. Removes and returns the entries
    /// whose code has been replaced. This cannot wait for the map, by when the process may have ended.
    pub fn remove_replaced(&mut self, mut pages: usize, memory: &mut ProcessMemory) -> Vec<GeneratedCode> {
        let first = std::mem::take(&mut self.next_to_check);
        let mut replaced = Vec::new();
        let (mut page, mut page_start) = (Vec::new(), None);
        self.entries.retain(|entry| {
            let GeneratedCode { pid, address, .. } = entry.code;
            if address < first || self.next_to_check != 0 || entry.block.is_none() {
                return true;
            }
            let offset = address as usize % PAGE_BYTES;
            let start = Address(address - offset as u64);
            if page_start.replace(start) != Some(start) {
                if pages == 0 {
                    self.next_to_check = address;
                    return true;
                }
                pages -= 1;
                page = memory.read(pid, start, PAGE_BYTES as u64).unwrap_or_default();
            }
            let block = page.as_chunks().0.get(offset / BLOCK_BYTES);
            let is_replaced = entry.compare(block) == Check::Replaced;
            if is_replaced {
                replaced.push(entry.code);
            }
            !is_replaced
        });
        replaced
    }
}
