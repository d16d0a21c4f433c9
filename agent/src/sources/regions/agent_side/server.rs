//! The region server: the agent's thread that gives buffers and counters to the job's threads. It also gives
//! buffers to the tracers of GPUs, and dumps the job for a controller that Yama keeps from reading it.
//!
//! It starts only once some thread of the session has asked for it on the board. Until then, which in
//! most jobs is for ever, regions cost the agent no thread, no socket and no system call.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::MutexGuard;
use perftap_common::control::Slot;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::codec;
use perftap_common::recording::frame::Frame;
use perftap_common::settings::Launch;

use super::registry::SharedRegistry;
use crate::proc::coverage;
use crate::proc::tasks::threads_of;
use crate::proc::tree::ListedProcess;
use crate::runtime::mailbox::MAILBOX;
use crate::runtime::poller::{Polled, Poller};
use crate::sources::dump::{self, DumpPolicy};
use crate::sources::gpu::SharedTracers;
use crate::sources::regions::shared::protocol::{self, Message, REPLY_TIMEOUT, ThreadRequest};

/// How often the control thread is woken while a thread waits for it to act on the entry trigger.
const WAKE_INTERVAL: Duration = Duration::from_micros(200);

/// A running server. Dropping this ends its thread.
pub struct RegionServer {
    poller: Poller,
}

impl RegionServer {
    /// Starts to serve the process of `slot`, and the processes below it.
    pub fn start(
        slot: &Slot,
        launch: Option<Launch>,
        registry: &SharedRegistry,
        tracers: &SharedTracers,
        dump_policy: DumpPolicy,
    ) -> std::io::Result<Self> {
        let handler = RequestHandler {
            socket: protocol::bind(&protocol::server_address(slot)?)?,
            root: slot.process,
            launch,
            registry: Arc::clone(registry),
            tracers: Arc::clone(tracers),
            dump_policy,
        };
        let descriptors = vec![handler.socket.as_raw_fd()];
        let serve = move |_: &mut Polled| {
            match protocol::receive_request(&handler.socket) {
                Ok(message) => handler.handle(&message),
                Err(Errno::EAGAIN) => return PollTimeout::NONE,
                Err(_) => {}
            }
            PollTimeout::ZERO
        };
        // SAFETY: `serve` owns the socket.
        let poller = unsafe { Poller::start(descriptors, serve) }?;
        Ok(Self { poller })
    }

    /// Returns the id of the server's thread.
    pub fn tid(&self) -> Tid {
        self.poller.tid
    }
}

struct RequestHandler {
    socket: OwnedFd,
    /// The topmost process that the agent covers.
    root: ProcessId,
    launch: Option<Launch>,
    registry: SharedRegistry,
    tracers: SharedTracers,
    dump_policy: DumpPolicy,
}

impl RequestHandler {
    fn handle(&self, message: &Message) {
        let reply = |words: &[u64], descriptors: &[RawFd]| {
            // A thread that does not take its reply has stopped waiting for it.
            let _ = protocol::send(&self.socket, message.reply_address.as_ref(), words, descriptors);
        };
        let pid = Pid(message.sender.pid().cast_unsigned());
        match ThreadRequest::decode(&message.words) {
            Some(ThreadRequest::NewBuffer) => {
                let process = self.covered_process(message.sender.uid(), pid);
                match process.and_then(|process| self.registry.lock().create_buffer(process)) {
                    Some((id, file)) => reply(&[id.0], &[file.as_raw_fd()]),
                    None => reply(&[], &[]),
                }
            }
            Some(ThreadRequest::JoinWindow(buffer)) => {
                // The lock is held until the reply has been sent, since that keeps its descriptors open.
                let mut registry = self.registry.lock();
                let counters = registry.join_window(pid, buffer).unwrap_or_default();
                reply(&counters.words, &counters.descriptors);
            }
            Some(ThreadRequest::BorrowMembers(buffer)) => {
                let registry = self.registry.lock();
                let members = registry.lend_members(pid, buffer).unwrap_or_default();
                reply(&members.words, &members.descriptors);
            }
            Some(ThreadRequest::ReportEntry { buffer, name_hash }) => {
                let began = Instant::now();
                let mut registry = self.registry.lock();
                registry.count_entry(pid, buffer, name_hash);
                // The reply holds the thread back until the control thread has acted on the trigger.
                while registry.has_entry_trigger_fired() && began.elapsed() < REPLY_TIMEOUT / 2 {
                    MutexGuard::unlocked(&mut registry, || {
                        MAILBOX.wake();
                        std::thread::sleep(WAKE_INTERVAL);
                    });
                }
                reply(&[], &[]);
            }
            Some(ThreadRequest::Dump(pid)) => {
                match self.covered_process(message.sender.uid(), pid).and_then(|_| self.write_dump(pid)) {
                    Some(file) => reply(&[], &[file.as_raw_fd()]),
                    None => reply(&[], &[]),
                }
            }
            Some(ThreadRequest::NewTraceBuffer) => {
                let process = self.covered_process(message.sender.uid(), pid);
                match process.and_then(|process| self.tracers.lock().add(process)) {
                    Some(file) => reply(&[], &[file.as_raw_fd()]),
                    None => reply(&[], &[]),
                }
            }
            None => reply(&[], &[]),
        }
    }

    fn write_dump(&self, pid: Pid) -> Option<File> {
        let settings = self.dump_policy.settings();
        let process = ListedProcess {
            stat: Stat::read(pid).filter(|_| settings.may_read)?,
            threads: threads_of(settings.kernel, pid),
        };
        let mut bytes = codec::header();
        Frame::Dump(Box::new(dump::take(&[process], settings))).append_to(&mut bytes);
        let file = File::from(memfd_create(c"perftap-dump", MFdFlags::MFD_CLOEXEC).ok()?);
        file.write_all_at(&bytes, 0).ok()?;
        Some(file)
    }

    /// Returns the process `pid`, if the agent covers it and the sender runs as the agent's user.
    fn covered_process(&self, uid: u32, pid: Pid) -> Option<ProcessId> {
        if uid != nix::unistd::geteuid().as_raw() {
            return None;
        }
        let process = Stat::read(pid)?.id;
        let is_covered =
            process == self.root || coverage::processes_above(process, self.launch).contains(&self.root);
        is_covered.then_some(process)
    }
}
