//! Reads the memory of measured processes through `/proc/PID/mem`, where a bad address is only an error.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use perftap_common::process::Pid;

use super::address_space::parse_maps;
use crate::kernel::Kernel;
use crate::proc::Address;

/// Every size of page is a multiple of this.
const PAGE_BYTES: u64 = 4096;
/// No sample copies more of a stack than this.
const MAX_STACK_BYTES: u64 = 64 << 10;
/// Each attempt reads the process's mappings, so a measurement makes only this many.
const MAX_FAULTED_STACKS: usize = 1024;

pub struct ProcessMemory {
    kernel: &'static dyn Kernel,
    /// The memory that was read last.
    open: Option<OpenMemory>,
    /// The processes whose memory may not be read. They are not tried again, since Yama logs each refusal.
    refused: Vec<Pid>,
    /// The places where [`Self::fault_in_stack`] has been tried.
    faulted_stacks: Vec<(Pid, Address)>,
}

struct OpenMemory {
    pid: Pid,
    file: File,
}

impl ProcessMemory {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self { kernel, open: None, refused: Vec::new(), faulted_stacks: Vec::new() }
    }

    /// Reads `length` bytes as they are now, or fewer if the mapped memory ends sooner.
    pub fn read(&mut self, pid: Pid, address: Address, length: u64) -> Option<Vec<u8>> {
        if self.open.as_ref().is_none_or(|open| open.pid != pid) {
            if self.refused.contains(&pid) {
                return None;
            }
            let opened = self.kernel.open(&format!("/proc/{pid}/mem"));
            if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
                self.refused.push(pid);
            }
            self.open = Some(OpenMemory { pid, file: opened.ok()? });
        }
        let mut bytes = vec![0; length as usize];
        let length = self.open.as_ref()?.file.read_at(&mut bytes, address.0).ok()?;
        if length == 0 {
            // The descriptor belongs to an address space that has ended, as by `exec`.
            self.open = None;
            return None;
        }
        bytes.truncate(length);
        Some(bytes)
    }

    /// Reads a stack from `end` on, where a sample's copy of it has ended.
    ///
    /// The kernel takes no page fault in a sample, so its copy ends at a page that the thread has never touched, as
    /// in a large array. A read maps the shared page of zeros there, which costs the job no memory.
    pub fn fault_in_stack(&mut self, pid: Pid, end: Address) {
        if !end.0.is_multiple_of(PAGE_BYTES)
            || self.faulted_stacks.len() == MAX_FAULTED_STACKS
            || self.faulted_stacks.contains(&(pid, end))
        {
            return;
        }
        self.faulted_stacks.push((pid, end));
        // What lies beyond the stack's own mapping may be a device's memory.
        let maps = self.kernel.read(&format!("/proc/{pid}/maps")).unwrap_or_default();
        let stack = parse_maps(&maps).find(|line| line.start < end && end < line.end && line.file.inode == 0);
        if let Some(stack) = stack {
            self.read(pid, end, MAX_STACK_BYTES.min(stack.end.0 - end.0));
        }
    }

    /// Forgets a process that has ended.
    pub fn forget(&mut self, pid: Pid) {
        self.open.take_if(|open| open.pid == pid);
        self.refused.retain(|other| *other != pid);
    }
}
