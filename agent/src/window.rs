//! An open window: its collector, its file, and the thread that drains its rings.

use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::poll::PollTimeout;
use parking_lot::Mutex;
use perftap_common::control::{Order, Slot};
use perftap_common::name::SessionName;
use perftap_common::process::{self, ProcessId, Tid};
use perftap_common::recording::directory;
use perftap_common::recording::frame::{Begin, Ending, Frame};
use perftap_common::spec::Spec;

use crate::collect::tree::Tree;
use crate::collect::{Collector, Prepared, per_cpu};
use crate::cpu_claim::CpuClaim;
use crate::kernel::Kernel;
use crate::output::Output;
use crate::poller::Poller;
use crate::regions::desk::{self, Register};
use crate::regions::survey::Panel;

/// How often the threads' logs of their regions are read, in milliseconds. They last three times that.
const READ_REGIONS_EVERY: u8 = 10;

pub struct Opening<'a> {
    pub kernel: &'static dyn Kernel,
    pub tree: Tree,
    pub order: &'a Order,
    pub session: &'a SessionName,
    pub directory: &'a Path,
    pub slot: &'a Slot,
    pub joined_late: bool,
    pub regions: &'a desk::Shared,
    /// The agent's threads that are not the window's own.
    pub helper: Option<Tid>,
}

pub struct Window {
    pub order: Order,
    pub start_ns: u64,
    // Before the instruments, so that the thread ends before the rings that it polls.
    _drain: Option<Poller>,
    instruments: Arc<Mutex<Instruments>>,
    output: Output,
    claim: Option<CpuClaim>,
}

impl Window {
    /// Fails only if the recording cannot be written, or whole CPUs cannot be had.
    pub fn open(opening: Opening<'_>) -> Result<Self, String> {
        let Opening { kernel, tree, order, session, directory, slot, joined_late, regions, helper } = opening;
        let host = process::host();
        let unwritable = |error| directory::explain(directory, &error);
        let mut output =
            Output::create(directory, order.window, &host, slot.process.pid).map_err(unwritable)?;
        let (prepared, claim) =
            prepare(kernel, tree, &order.spec, session).inspect_err(|_| output.discard())?;
        let mut collector = prepared.go(helper);
        if claim.is_none() {
            regions
                .lock()
                .begin_survey(Panel::new(kernel, collector.plan()), collector.plan().sampler.is_some());
        }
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
        let start_ns = collector.start_ns;
        let instruments = Arc::new(Mutex::new(Instruments { collector, regions: Arc::clone(regions) }));
        output.append(&frames).inspect_err(|_| output.discard()).map_err(unwritable)?;
        // With no thread to spare the rings are drained at each flush, and what that loses is reported.
        let drain = start_draining(&instruments);
        Ok(Self { order: order.clone(), start_ns, _drain: drain, instruments, output, claim })
    }

    /// Keeps a new thread of the agent's out of the job's figures.
    pub fn enlist(&self, helper: Tid) {
        self.instruments.lock().collector.enlist(helper);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let frames = self.instruments.lock().checkpoint(false);
        self.output.append(&frames)
    }

    /// Makes the file whole as of now. The events stay open until the window is dropped, which can
    /// then wait until the controller has its answer.
    pub fn end(&mut self, ending: Ending, caveat: Option<&str>) -> io::Result<()> {
        let mut frames = self.instruments.lock().checkpoint(true);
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

struct Instruments {
    collector: Collector,
    regions: desk::Shared,
}

impl Instruments {
    /// Returns whether any thread has regions.
    fn place_samples(&mut self) -> bool {
        let (samples, horizon_ns) = self.collector.take_sampled();
        let Register { sheets, survey, .. } = &mut *self.regions.lock();
        survey.iter_mut().for_each(|survey| survey.place(sheets, &samples, horizon_ns));
        !sheets.is_empty()
    }

    fn checkpoint(&mut self, is_last: bool) -> Vec<Frame> {
        // Read first, so that no region outlasts its window.
        let read = {
            let mut register = self.regions.lock();
            register.sweep();
            let Register { sheets, survey, .. } = &mut *register;
            survey.as_mut().map(|survey| survey.read(sheets))
        };
        let mut frames = self.collector.checkpoint(is_last);
        self.place_samples();
        if let Some((survey, read)) = self.regions.lock().survey.as_mut().zip(read) {
            frames.extend(survey.frames(read, is_last));
        }
        frames
    }
}

impl Drop for Instruments {
    fn drop(&mut self) {
        self.regions.lock().end_survey();
    }
}

fn start_draining(shared: &Arc<Mutex<Instruments>>) -> Option<Poller> {
    let rings = Some(shared.lock().collector.ring_descriptors()).filter(|rings| !rings.is_empty())?;
    let instruments = Arc::clone(shared);
    let drain = move || {
        let mut instruments = instruments.lock();
        instruments.collector.drain();
        let is_hurried = instruments.place_samples() && instruments.collector.plan().sampler.is_some();
        if is_hurried { READ_REGIONS_EVERY.into() } else { PollTimeout::NONE }
    };
    // SAFETY: the descriptors are the collector's, which `drain` keeps alive.
    let poller = unsafe { Poller::start(rings, drain) }.ok()?;
    shared.lock().collector.enlist(poller.tid);
    Some(poller)
}
