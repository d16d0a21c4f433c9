//! Reads the memory of measured processes through `/proc/PID/mem`, where a bad address is only an error.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use perftap_common::process::Pid;

use crate::kernel::Kernel;
use crate::proc::Address;

pub struct ProcessMemory {
    kernel: &'static dyn Kernel,
    /// The memory that was read last.
    open: Option<OpenMemory>,
    /// The processes whose memory may not be read. They are not tried again, since Yama logs each refusal.
    refused: Vec<Pid>,
}

struct OpenMemory {
    pid: Pid,
    file: File,
}

impl ProcessMemory {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self { kernel, open: None, refused: Vec::new() }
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

    /// Forgets a process that has ended.
    pub fn forget(&mut self, pid: Pid) {
        self.open.take_if(|open| open.pid == pid);
        self.refused.retain(|other| *other != pid);
    }
}
