//! All that measures for a window or a flight recorder: a collector, the regions, and the thread
//! that drains the rings. It yields frames, and knows of no file.

use std::sync::Arc;

use nix::poll::PollTimeout;
use parking_lot::Mutex;
use perftap_common::control::Slot;
use perftap_common::name::SessionName;
use perftap_common::process::{self, ProcessId, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{Begin, ClockOffset, Frame};
use perftap_common::spec::Spec;

use crate::kernel::Kernel;
use crate::perf::cpu_claim::CpuClaim;
use crate::perf::per_cpu;
use crate::proc::tree::Tree;
use crate::runtime::poller::Poller;
use crate::sources::cpu::Collector;
use crate::sources::regions::aggregator::Panel;
use crate::sources::regions::server::{self, Register};

/// How often the threads' logs of their regions are read, in milliseconds. They last three times that.
const READ_REGIONS_EVERY: u8 = 10;

/// The agent that measures.
pub struct Owner<'a> {
    pub kernel: &'static dyn Kernel,
    pub session: &'a SessionName,
    pub slot: &'a Slot,
    /// Its thread that is not the measurement's own.
    pub helper: Option<Tid>,
}

/// The CPUs of a per-CPU window cannot be measured. Any other measurement can always be armed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ArmError(String);

/// A measurement whose events are open, and which has not started.
pub struct ArmedMeasurement(Measurement, Option<server::Shared>);

impl ArmedMeasurement {
    pub fn arm(
        owner: &Owner<'_>,
        tree: Tree,
        spec: &Spec,
        may_wait_long: bool,
        regions: Option<&server::Shared>,
    ) -> Result<Self, ArmError> {
        Ok(Self(Measurement::open(owner, tree, spec, may_wait_long).map_err(ArmError)?, regions.cloned()))
    }

    pub fn hold(&mut self) {
        self.0.with_collector(Collector::hold);
    }

    pub fn refresh(&mut self) -> bool {
        self.0.with_collector(Collector::look_again)
    }

    pub fn exclude_thread(&self, tid: Tid) {
        self.0.exclude_thread(tid);
    }

    pub fn start(mut self, at_ns: Option<u64>) -> Measurement {
        self.0.go(at_ns, self.1.as_ref());
        self.0
    }
}

pub struct Measurement {
    kernel: &'static dyn Kernel,
    /// With no window's number or label, and until it has begun no time or counters either.
    pub begin: Begin,
    rank: Option<Rank>,
    pub start_ns: u64,
    // Before the instruments, so that the thread ends before the rings that it polls.
    drain: Option<Poller>,
    instruments: Arc<Mutex<Instruments>>,
    claim: Option<CpuClaim>,
}

impl Measurement {
    pub fn start_ns(&self) -> u64 {
        self.start_ns
    }

    pub fn counters(&self) -> &[perftap_common::recording::frame::Counter] {
        &self.begin.counters
    }

    pub fn finish_start(&self) {
        self.settle_in();
    }

    pub fn exclude_thread(&self, tid: Tid) {
        self.with_collector(|collector| collector.enlist(tid));
    }

    // SHIM: use ArmedMeasurement::arm
    pub fn open(owner: &Owner<'_>, tree: Tree, spec: &Spec, is_armed: bool) -> Result<Self, String> {
        let kernel = owner.kernel;
        let (mut collector, claim) = match &spec.cpus {
            None => (Collector::for_tree(kernel, tree, spec, is_armed), None),
            Some(wanted) => {
                let cpus = per_cpu::resolve(kernel, wanted)?;
                let claim = CpuClaim::take(kernel, &cpus, owner.session)?;
                (Collector::for_cpus(kernel, cpus, spec)?, Some(claim))
            }
        };
        owner.helper.into_iter().for_each(|helper| collector.enlist(helper));
        let begin = Begin {
            session: owner.session.to_string(),
            window: WindowNumber(0),
            label: None,
            host: process::host(),
            process: owner.slot.process,
            writer: ProcessId::current().unwrap_or(owner.slot.process),
            rank: owner.slot.rank.map(|rank| rank.number),
            start_unix_ns: 0,
            joined_late: false,
            counters: Vec::new(),
            sampling: collector.sampling(),
            metrics: spec.metrics.clone(),
            is_per_cpu: claim.is_some(),
            start_span_ns: 0,
        };
        let instruments = Arc::new(Mutex::new(Instruments { collector, regions: None }));
        // With no thread to spare the rings are drained at each flush, and what that loses is reported.
        let drain = start_draining(&instruments);
        Ok(Self { kernel, begin, rank: owner.slot.rank, start_ns: 0, drain, instruments, claim })
    }

    /// Begins now, or at an instant that is moments away. With no `regions` those are left alone.
    pub fn go(&mut self, at_ns: Option<u64>, regions: Option<&server::Shared>) {
        let instruments = &mut *self.instruments.lock();
        let collector = &mut instruments.collector;
        collector.go(at_ns);
        instruments.regions = regions.filter(|_| self.claim.is_none()).map(Arc::clone);
        if let Some(regions) = &instruments.regions {
            regions.lock().begin_survey(Panel::new(self.kernel, collector.plan()), collector.start_ns);
        }
        (self.start_ns, self.begin.counters) = (collector.start_ns, collector.counters());
        (self.begin.start_unix_ns, self.begin.start_span_ns) =
            (collector.start_unix_ns, collector.start_span_ns);
    }

    /// Does what was left until the start had been answered.
    pub fn settle_in(&self) {
        self.with_collector(Collector::settle_in);
        // It may have regions to read from now on.
        self.drain.iter().for_each(Poller::nudge);
    }

    /// The frames that a file begins with.
    pub fn heading(&self, begin: Begin, clock: Option<ClockOffset>, cause: Option<String>) -> Vec<Frame> {
        let rank = self.rank.map(|rank| Frame::Ranks(vec![(begin.process.pid, rank)]));
        [Some(Frame::Begin(Box::new(begin))), rank, clock.map(Frame::Clock), cause.map(Frame::Cause)]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn with_collector<T>(&self, body: impl FnOnce(&mut Collector) -> T) -> T {
        body(&mut self.instruments.lock().collector)
    }

    /// The frames that bring a recording up to now. If `is_last`, they say all that is left to say.
    pub fn checkpoint(&self, is_last: bool) -> Vec<Frame> {
        self.checkpoint_and(is_last, |_| {})
    }

    /// Also runs `then` before anything more is drained.
    pub fn checkpoint_and(&self, is_last: bool, then: impl FnOnce(&mut Collector)) -> Vec<Frame> {
        let mut instruments = self.instruments.lock();
        let mut frames = instruments.checkpoint(is_last);
        then(&mut instruments.collector);
        drop(instruments);
        frames.extend(is_last.then(|| self.caveats()).into_iter().flatten());
        frames
    }

    /// What is said only once, at the end.
    pub fn caveats(&self) -> Vec<Frame> {
        let Instruments { collector, regions } = &*self.instruments.lock();
        let of_regions = regions.as_ref().and_then(|regions| Some(regions.lock().survey.as_ref()?.caveats()));
        collector
            .last_caveats()
            .into_iter()
            .chain(of_regions.unwrap_or_default())
            .map(Frame::Caveat)
            .collect()
    }

    pub fn release_cpus(&mut self) {
        self.claim = None;
    }
}

struct Instruments {
    collector: Collector,
    regions: Option<server::Shared>,
}

impl Instruments {
    /// Returns whether any thread has regions.
    fn place_samples(&mut self) -> bool {
        let (samples, horizon_ns) = self.collector.take_sampled();
        self.regions.as_ref().is_some_and(|regions| {
            let Register { sheets, survey, .. } = &mut *regions.lock();
            survey.iter_mut().for_each(|survey| survey.place(sheets, &samples, horizon_ns));
            !sheets.is_empty()
        })
    }

    fn checkpoint(&mut self, is_last: bool) -> Vec<Frame> {
        // Read first, so that no region outlasts its window.
        let read = self.regions.as_ref().and_then(|regions| {
            let mut register = regions.lock();
            register.sweep();
            let Register { sheets, survey, .. } = &mut *register;
            survey.as_mut().map(|survey| survey.read(sheets))
        });
        let mut frames = self.collector.checkpoint(is_last);
        self.place_samples();
        frames.extend(
            self.regions
                .as_ref()
                .zip(read)
                .and_then(|(regions, read)| Some(regions.lock().survey.as_mut()?.frames(read)))
                .unwrap_or_default(),
        );
        frames
    }
}

impl Drop for Instruments {
    fn drop(&mut self) {
        self.regions.iter().for_each(|regions| regions.lock().end_survey());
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
