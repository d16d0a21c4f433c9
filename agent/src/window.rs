//! An open window: its collector, its file, and the thread that drains its rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use perftap_common::control::{Order, Slot};
use perftap_common::name::SessionName;
use perftap_common::process::{self, ProcessId};
use perftap_common::recording::directory;
use perftap_common::recording::frame::{Begin, Ending, Frame};
use perftap_common::spec::Spec;

use crate::collect::tree::Tree;
use crate::collect::{Collector, Prepared, per_cpu};
use crate::cpu_claim::CpuClaim;
use crate::guest;
use crate::kernel::Kernel;
use crate::output::Output;

pub struct Opening<'a> {
    pub kernel: &'static dyn Kernel,
    pub tree: Tree,
    pub order: &'a Order,
    pub session: &'a SessionName,
    pub directory: &'a Path,
    pub slot: &'a Slot,
    pub joined_late: bool,
}

pub struct Window {
    pub order: Order,
    pub start_ns: u64,
    // Before the collector, so that the thread ends before the rings that it polls.
    drain: Option<Drain>,
    collector: Arc<Mutex<Collector>>,
    output: Output,
    claim: Option<CpuClaim>,
}

impl Window {
    /// Fails only if the recording cannot be written, or whole CPUs cannot be had.
    pub fn open(opening: Opening<'_>) -> Result<Self, String> {
        let Opening { kernel, tree, order, session, directory, slot, joined_late } = opening;
        let host = process::host();
        let unwritable = |error| directory::explain(directory, &error);
        let mut output =
            Output::create(directory, order.window, &host, slot.process.pid).map_err(unwritable)?;
        let (prepared, claim) =
            prepare(kernel, tree, &order.spec, session).inspect_err(|_| output.discard())?;
        let mut collector = prepared.go();
        let mut frames = vec![Frame::Begin(Box::new(Begin {
            session: session.to_string(),
            window: order.window,
            label: order.label.clone(),
            host,
            process: slot.process,
            writer: ProcessId::current().unwrap_or(slot.process),
            rank: slot.rank,
            start_unix_ns: collector.start_unix_ns,
            joined_late,
            counters: collector.counters(),
            sampling: collector.sampling(),
            metrics: order.spec.metrics.clone(),
            is_per_cpu: claim.is_some(),
            start_span_ns: collector.start_span_ns,
        }))];
        frames.extend(collector.take_news());
        output.append(&frames).inspect_err(|_| output.discard()).map_err(unwritable)?;
        let start_ns = collector.start_ns;
        let collector = Arc::new(Mutex::new(collector));
        // With no thread to spare the rings are drained at each flush, and what that loses is reported.
        let drain = Drain::start(&collector);
        Ok(Self { order: order.clone(), start_ns, drain, collector, output, claim })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let frames = self.collector.lock().checkpoint(false);
        self.output.append(&frames)
    }

    /// Makes the file whole as of now. The events stay open until the window is dropped, which can
    /// then wait until the controller has its answer.
    pub fn end(&mut self, ending: Ending, caveat: Option<&str>) -> io::Result<()> {
        let mut frames = self.collector.lock().checkpoint(true);
        frames.extend(caveat.map(|text| Frame::Caveat(text.into())));
        frames.push(Frame::End(ending));
        // Before the answer, upon which another session may want these CPUs.
        self.claim.take_if(|_| ending != Ending::Suspended);
        self.output.restore().and(self.output.append(&frames))
    }

    pub fn discard(self) {
        self.output.discard();
    }
}

fn prepare(
    kernel: &'static dyn Kernel,
    tree: Tree,
    spec: &Spec,
    session: &SessionName,
) -> Result<(Prepared, Option<CpuClaim>), String> {
    let Some(wanted) = &spec.cpus else { return Ok((Prepared::for_tree(kernel, tree, spec), None)) };
    let cpus = per_cpu::resolve(kernel, wanted)?;
    let claim = CpuClaim::take(kernel, &cpus, session)?;
    Ok((Prepared::for_cpus(kernel, cpus, spec)?, Some(claim)))
}

impl Drop for Window {
    fn drop(&mut self) {
        self.drain.take().into_iter().for_each(Drain::stop);
    }
}

struct Drain {
    stop: Arc<EventFd>,
    thread: JoinHandle<()>,
}

impl Drain {
    fn start(collector: &Arc<Mutex<Collector>>) -> Option<Self> {
        let rings = collector.lock().ring_descriptors();
        if rings.is_empty() {
            return None;
        }
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok()?);
        let (collector, stopped) = (Arc::clone(collector), Arc::clone(&stop));
        let thread = guest::spawn(move || {
            collector.lock().enlist_this_thread();
            // SAFETY: the descriptors are the collector's, and this thread keeps the collector alive.
            let rings = rings.iter().map(|ring| unsafe { BorrowedFd::borrow_raw(*ring) });
            let mut waits: Vec<PollFd<'_>> = [stopped.as_fd()]
                .into_iter()
                .chain(rings)
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            while matches!(poll(&mut waits, PollTimeout::NONE), Ok(_) | Err(Errno::EINTR))
                && waits[0].any() != Some(true)
            {
                collector.lock().drain();
            }
        });
        Some(Self { stop, thread: thread.ok()? })
    }

    fn stop(self) {
        if self.stop.write(1).is_ok() {
            // A panic there has cost samples, which the kernel has counted as lost.
            let _ = self.thread.join();
        }
    }
}
