//! The source of the figures of whole GPUs. It sums the rates that the node's monitor reports.
//!
//! The monitor reads the devices only while some agent is connected. So its first report comes a moment after the
//! start, and the totals are scaled up for that as those of a multiplexed event are.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use perftap_common::clock;
use perftap_common::gpu::monitor::{Figures, MAX_REPORT_BYTES, Report, UNITS};
use perftap_common::metric::GPU_COUNTERS;
use perftap_common::recording::frame::{
    Counter, Frame, Missing, MissingStatus, Reading, Scope, Source, Unit,
};
use perftap_common::spec::Spec;

use super::context::Context;
use super::source::{ArmedSource, Checkpoint, CheckpointKind, RunningSource, Start};

/// A monitor that has been silent for this long has hung.
const MAX_SILENCE_NS: u64 = 10_000_000_000;

/// A condition must not be tested without its figures, so its measurement waits this long for the first report.
const FIRST_REPORT_TIMEOUT_NS: u64 = 3_000_000_000;
const FIRST_REPORT_POLL_INTERVAL: Duration = Duration::from_millis(5);

const NO_ANSWER: &str = "perftap's monitor of the GPUs has ended, or their driver does not answer it";

pub fn arm(spec: &Spec) -> Option<Box<dyn ArmedSource>> {
    let mut source = Box::new(GpuFigures::new(connect(spec.gpu.monitor.as_deref()?).ok()));
    if spec.condition_counters.iter().any(|name| GPU_COUNTERS.contains(&name.as_str())) {
        source.await_first_report(clock::monotonic_ns() + FIRST_REPORT_TIMEOUT_NS);
    }
    Some(source)
}

fn connect(name: &str) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    // Any user can take a name in the abstract namespace.
    let owner = socket::getsockopt(&socket, sockopt::PeerCredentials)?.uid();
    if owner == 0 || owner == nix::unistd::geteuid().as_raw() { Ok(socket) } else { Err(Errno::EACCES) }
}

/// The armed and the running source are one type, because the reports before the start only give the first rates.
struct GpuFigures {
    /// This is `None` once the monitor has gone.
    socket: Option<OwnedFd>,
    latest: Option<Report>,
    /// There is an entry for each of the GPUs of the reports.
    totals: Vec<[Total; GPU_COUNTERS.len()]>,
    first_counter: usize,
    start_ns: u64,
    /// The part of the measurement that the totals are of.
    covered_ns: Option<(u64, u64)>,
    withdrawn: [bool; GPU_COUNTERS.len()],
}

#[derive(Clone, Copy, Default)]
struct Total {
    /// For memory this is the peak.
    sum: u64,
    /// A total must not shrink, though its last part is a guess.
    reported: u64,
}

impl ArmedSource for GpuFigures {
    fn start(mut self: Box<Self>, _context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        self.receive();
        (self.start_ns, self.first_counter) = (start.time_ns, start.counters.len());
        for (index, (name, unit)) in GPU_COUNTERS.into_iter().zip(UNITS).enumerate() {
            let missing = self.why_missing(index);
            self.withdrawn[index] = missing.is_some();
            start.counters.push(Counter {
                name: name.into(),
                unit,
                source: missing.map_or(Ok(Source::Gpu), Err),
            });
        }
        self
    }
}

impl RunningSource for GpuFigures {
    fn checkpoint(&mut self, _context: &mut Context, checkpoint: &mut Checkpoint) {
        let was_covered = self.covered_ns.is_some();
        let has_news = self.receive();
        let heard_ns = self.latest.as_ref().map_or(self.start_ns, |report| report.until_ns);
        if !has_news && checkpoint.time_ns.saturating_sub(heard_ns) > MAX_SILENCE_NS {
            self.socket = None;
        }
        for index in 0..GPU_COUNTERS.len() {
            if let Some(missing) = self.why_missing(index).filter(|_| !self.withdrawn[index]) {
                self.withdrawn[index] = true;
                checkpoint.counts.withdrawn.push(((self.first_counter + index) as u32, missing));
            }
        }
        // A report from just before the start gives the rates of a short measurement.
        let is_recent = |report: &&Report| {
            self.covered_ns.is_some()
                || report.until_ns + (report.until_ns - report.from_ns) * 2 > self.start_ns
        };
        let Some(report) = self.latest.as_ref().filter(is_recent) else { return };
        let (from_ns, until_ns) = *self.covered_ns.get_or_insert((self.start_ns, self.start_ns));
        if !was_covered && !report.gpus.is_empty() {
            checkpoint
                .frames
                .push(Frame::MonitoredGpus(report.gpus.iter().map(|(gpu, _)| gpu.clone()).collect()));
        }
        let shared = Some((checkpoint.time_ns - self.start_ns, checkpoint.time_ns.saturating_sub(from_ns)));
        for ((gpu, figures), totals) in report.gpus.iter().zip(&mut self.totals) {
            for (index, total) in totals.iter_mut().enumerate() {
                let Some(figure) = figures[index] else { continue };
                let reading = if UNITS[index] == Unit::BytesHeld {
                    let peak = total.sum.max(figure);
                    total.sum =
                        if matches!(checkpoint.kind, CheckpointKind::Retained { .. }) { 0 } else { peak };
                    Reading::exact(peak)
                } else {
                    let so_far = total.sum + amount(figure, checkpoint.time_ns.saturating_sub(until_ns));
                    total.reported = total.reported.max(so_far);
                    Reading { value: total.reported, shared }
                };
                checkpoint.add_row(Scope::Gpu(gpu.address), self.first_counter + index, reading);
            }
        }
    }
}

impl GpuFigures {
    fn new(socket: Option<OwnedFd>) -> Self {
        Self {
            socket,
            latest: None,
            totals: Vec::new(),
            first_counter: 0,
            start_ns: u64::MAX,
            covered_ns: None,
            withdrawn: Default::default(),
        }
    }

    /// Gives the monitor up unless it has reported by `deadline_ns`. A report that is read later still counts,
    /// because it may be the agent that was stopped.
    fn await_first_report(&mut self, deadline_ns: u64) {
        while self.socket.is_some() && !self.receive() {
            if clock::monotonic_ns() > deadline_ns {
                self.socket = None;
            } else {
                std::thread::sleep(FIRST_REPORT_POLL_INTERVAL);
            }
        }
    }

    /// Takes the reports that have come, and returns whether there were any.
    fn receive(&mut self) -> bool {
        let (mut bytes, mut has_news) = (vec![0; MAX_REPORT_BYTES], false);
        while let Some(socket) = &self.socket {
            let report = match socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::empty()) {
                Err(Errno::EAGAIN) => break,
                received => received.ok().and_then(|length| Report::decode(&bytes[..length])),
            };
            match report.filter(|report| report.from_ns <= report.until_ns) {
                Some(report) => self.add(report),
                None => self.socket = None,
            }
            has_news = true;
        }
        has_news
    }

    fn add(&mut self, report: Report) {
        self.totals.resize(report.gpus.len(), Default::default());
        if report.until_ns > self.start_ns {
            let first_ns = report.from_ns.max(self.start_ns);
            let (_, until_ns) = self.covered_ns.get_or_insert((first_ns, first_ns));
            let length_ns = report.until_ns.saturating_sub(std::mem::replace(until_ns, report.until_ns));
            for ((_, figures), totals) in report.gpus.iter().zip(&mut self.totals) {
                add_figures(totals, figures, length_ns);
            }
        }
        self.latest = Some(report);
    }

    fn why_missing(&self, counter: usize) -> Option<Missing> {
        let (status, why) = match &self.latest {
            Some(report) if report.gpus.is_empty() => (MissingStatus::Unsupported, &*report.why_none),
            Some(report) if report.gpus.iter().any(|(_, figures)| figures[counter].is_none()) => {
                (MissingStatus::Unsupported, "a GPU or its driver does not give this figure")
            }
            _ if self.socket.is_none() => (MissingStatus::NotCounted, NO_ANSWER),
            _ => return None,
        };
        Some(Missing { status, why: why.into() })
    }
}

fn add_figures(totals: &mut [Total; GPU_COUNTERS.len()], figures: &Figures, length_ns: u64) {
    for (index, total) in totals.iter_mut().enumerate() {
        let figure = figures[index].unwrap_or(0);
        total.sum = match UNITS[index] {
            Unit::BytesHeld => total.sum.max(figure),
            _ => total.sum.saturating_add(amount(figure, length_ns)),
        };
    }
}

fn amount(per_second: u64, length_ns: u64) -> u64 {
    (per_second as f64 * length_ns as f64 / 1e9) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_monitor_is_given_up_at_the_deadline_only_if_it_has_not_reported() {
        for has_reported in [false, true] {
            let (ours, monitor) =
                socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_NONBLOCK)
                    .unwrap();
            if has_reported {
                socket::send(monitor.as_raw_fd(), &Report::default().encode(), MsgFlags::empty()).unwrap();
            }
            let mut source = GpuFigures::new(Some(ours));
            source.await_first_report(0);
            assert_eq!((source.latest.is_some(), source.socket.is_some()), (has_reported, has_reported));
        }
    }
}
