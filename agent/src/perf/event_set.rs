//! The events that each thread or CPU of a window gets, in a form that any of our threads can open.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use perftap_common::process::Tid;

use super::plan::{self, Plan, Planned};
use super::streams::{Kind, Streams};
use crate::kernel::{Attr, EVERY_THREAD, Kernel};
use crate::proc::pending_exec;

/// A counter of one thread or CPU: that one's row in the window, and the counter's place.
pub type Key = (usize, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Counter(Key),
    /// Writes to a ring.
    Feed(Kind),
}

#[derive(Clone, Copy)]
pub enum Target {
    Thread(Tid),
    Cpu(u32),
}

/// As much of a row as must be in one descriptor table: all its counters, or one of its feeds.
#[derive(Clone, Copy)]
pub struct Piece {
    pub row: usize,
    target: Target,
    feed: Option<usize>,
    /// The CPU from which it is quickest to open, if that is worth a move.
    pub best_from: Option<u32>,
}

struct Feed {
    kind: Kind,
    cpu: u32,
    attr: Attr,
    ring: RawFd,
}

pub struct Kit {
    pub kernel: &'static dyn Kernel,
    counters: Vec<Planned>,
    feeds: Vec<Feed>,
    begins_at_exec: bool,
}

impl Kit {
    pub fn new(kernel: &'static dyn Kernel, plan: &Plan, streams: &Streams, tracker: &Attr) -> Self {
        let feeds = streams.iter().filter_map(|stream| {
            let mut attr = *match plan.samplers().find(|(kind, _)| *kind == stream.kind) {
                Some((_, sampler)) => sampler.on(Some(stream.cpu)).next()?,
                None => tracker,
            };
            if plan.begins_at_exec {
                pending_exec::enable_on_exec(&mut attr);
            }
            Some(Feed { kind: stream.kind, cpu: stream.cpu, attr, ring: stream.fd().as_raw_fd() })
        });
        Self {
            kernel,
            counters: plan.counters.clone(),
            feeds: feeds.collect(),
            begins_at_exec: plan.begins_at_exec,
        }
    }

    /// The most descriptors that a row's counters take.
    pub fn counter_events(&self) -> usize {
        self.counters.iter().flat_map(|planned| &planned.opener).flat_map(|opener| opener.on(None)).count()
    }

    pub fn descriptors_of(&self, piece: &Piece) -> usize {
        if piece.feed.is_some() { 1 } else { self.counter_events() }
    }

    pub fn pieces(
        &self,
        row: usize,
        target: Target,
        has_feeds: bool,
        best_from: Option<u32>,
    ) -> impl Iterator<Item = Piece> {
        let feeds = (0..self.feeds.len()).filter(move |feed| match target {
            Target::Thread(_) => has_feeds,
            Target::Cpu(cpu) => has_feeds && cpu == self.feeds[*feed].cpu,
        });
        [None].into_iter().chain(feeds.map(Some)).map(move |feed| Piece { row, target, feed, best_from })
    }

    /// # Safety
    /// The calling thread's descriptor table must have the rings, under the numbers that they had
    /// when this was made.
    pub unsafe fn open(&self, piece: &Piece) -> Vec<(Role, nix::Result<OwnedFd>)> {
        let (tid, cpu) = match piece.target {
            Target::Thread(tid) => (tid, None),
            Target::Cpu(cpu) => (EVERY_THREAD, Some(cpu)),
        };
        let Some(feed) = piece.feed.map(|feed| &self.feeds[feed]) else {
            let opened =
                plan::open_counters(self.kernel, &self.counters, tid, cpu, self.begins_at_exec).into_iter();
            return opened.map(|(counter, event)| (Role::Counter((piece.row, counter)), event)).collect();
        };
        // SAFETY: the caller vouches for the number.
        let ring = unsafe { BorrowedFd::borrow_raw(feed.ring) };
        let event = self.kernel.open_event(&feed.attr, tid, Some(feed.cpu));
        let event = event.and_then(|event| self.kernel.redirect(event.as_fd(), ring).map(|()| event));
        vec![(Role::Feed(feed.kind), event)]
    }
}
