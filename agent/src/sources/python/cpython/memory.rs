//! Copies a process's memory in blocks, with as few system calls as it can.
//!
//! A walk over a thread's frames mostly touches the blocks that its last few walks did, so those are fetched
//! together at the beginning. Nothing is kept from one walk to the next but their addresses.

use nix::errno::Errno;
use perftap_common::process::Pid;

use crate::kernel::Kernel;
use crate::runtime::QuickMap;

const BLOCK_BYTES: usize = 1024;

/// At most this many blocks are fetched in advance.
const MAX_EXPECTED_BLOCKS: usize = 256;
/// A walk that needs more blocks than this fails.
const MAX_BLOCKS: usize = 4096;

/// A block is no longer fetched in advance once this many walks have not used it.
const MAX_IDLE_WALKS: u8 = 4;

/// A block that a thread's next walk will probably need.
#[derive(Clone, Copy)]
pub struct ExpectedBlock {
    address: u64,
    idle_walks: u8,
}

/// The copied blocks of one walk.
pub struct Memory {
    pub kernel: &'static dyn Kernel,
    pid: Pid,
    blocks: Vec<ExpectedBlock>,
    /// The index of each block in `blocks`, by its address.
    indexes: QuickMap<u64, usize>,
    /// The contents of `blocks`, and then those of earlier walks.
    bytes: Vec<u8>,
    /// Whether the kernel has denied access to the process.
    pub is_refused: bool,
}

impl Memory {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            pid: Pid(0),
            blocks: Vec::new(),
            indexes: QuickMap::default(),
            bytes: Vec::new(),
            is_refused: false,
        }
    }

    /// Begins a walk in the process `pid`.
    pub fn begin(&mut self, pid: Pid, expected: &[ExpectedBlock]) {
        (self.pid, self.is_refused) = (pid, false);
        self.blocks.clear();
        self.indexes.clear();
        self.fetch(expected);
    }

    /// Ends a walk, and replaces `expected` with the blocks for the same thread's next one.
    pub fn end(&self, expected: &mut Vec<ExpectedBlock>) {
        expected.clear();
        let recent = self.blocks.iter().filter(|block| block.idle_walks < MAX_IDLE_WALKS);
        for block in recent.take(MAX_EXPECTED_BLOCKS) {
            expected.push(ExpectedBlock { idle_walks: block.idle_walks + 1, ..*block });
        }
    }

    /// Adds `blocks`, up to the first that is not mapped.
    fn fetch(&mut self, blocks: &[ExpectedBlock]) {
        let start = self.blocks.len() * BLOCK_BYTES;
        let end = start + blocks.len() * BLOCK_BYTES;
        if self.is_refused || blocks.is_empty() || end > MAX_BLOCKS * BLOCK_BYTES {
            return;
        }
        self.bytes.resize(self.bytes.len().max(end), 0);
        let addresses: Vec<u64> = blocks.iter().map(|block| block.address).collect();
        let copied = self.kernel.read_memory(self.pid, &addresses, &mut self.bytes[start..end]);
        self.is_refused = matches!(copied, Err(Errno::EPERM | Errno::ENOSYS));
        for block in &blocks[..copied.unwrap_or(0) / BLOCK_BYTES] {
            self.indexes.insert(block.address, self.blocks.len());
            self.blocks.push(*block);
        }
    }

    /// Fills `bytes` from `address` on.
    pub fn read(&mut self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        if bytes.len() > 2 * BLOCK_BYTES {
            return (self.kernel.read_memory(self.pid, &[address], bytes) == Ok(bytes.len())).then_some(());
        }
        while !bytes.is_empty() {
            let within = address as usize % BLOCK_BYTES;
            let block = ExpectedBlock { address: address - within as u64, idle_walks: 0 };
            if !self.indexes.contains_key(&block.address) {
                self.fetch(&[block]);
            }
            let index = *self.indexes.get(&block.address)?;
            self.blocks[index] = block;
            let (now, later) = bytes.split_at_mut(bytes.len().min(BLOCK_BYTES - within));
            now.copy_from_slice(&self.bytes[index * BLOCK_BYTES + within..][..now.len()]);
            (address, bytes) = (address.checked_add(now.len() as u64)?, later);
        }
        Some(())
    }

    fn array<const N: usize>(&mut self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(base.wrapping_add(offset), &mut bytes)?;
        Some(bytes)
    }

    /// Reads the field at `offset` in the structure at `base`, as do the next two.
    pub fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_ne_bytes)
    }

    pub fn u32(&mut self, base: u64, offset: u64) -> Option<u32> {
        self.array(base, offset).map(u32::from_ne_bytes)
    }

    pub fn byte(&mut self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_ne_bytes)
    }
}
