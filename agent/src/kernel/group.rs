//! Groups of counters on one thread, which are read together with one system call.
//!
//! A group's leader is a dummy event. So a thread that still holds the leader after the members have
//! been closed occupies no breakpoint register and no PMU counter.
//!
//! A *reading* of a group is the time enabled, the time running, and then each member's count.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::{EventCode, MAX_EVENTS};
use perftap_common::process::Tid;

use super::attr::{self, Attr, Privileges};
use super::calls::{Kernel, Linux};
use super::job_table::JobTableEvent;

/// The number of times that a reading begins with.
pub const TIME_WORDS: usize = 2;

/// The words that the kernel writes before the first member: the number of events, the two times,
/// and the leader's count and id.
const HEADER_WORDS: usize = 5;
const LEADER_ID_INDEX: usize = HEADER_WORDS - 1;

/// The kernel writes a count and an id for each member.
const MEMBER_WORDS: usize = 2;

pub struct Group {
    kernel: &'static dyn Kernel,
    pub leader: OwnedFd,
    /// The kernel's id of the leader.
    pub id: u64,
    pub members: Vec<OwnedFd>,
    /// Whether a thread may have mapped the members' pages, which keeps them open after this is dropped.
    has_lent_members: AtomicBool,
}

impl Group {
    /// Opens and enables a group that is not inherited.
    ///
    /// If the kernel refuses a member, `on_refusal` gets its index, and a dummy event takes its place.
    pub fn open(
        kernel: &'static dyn Kernel,
        tid: Tid,
        attrs: impl Iterator<Item = Attr>,
        mut on_refusal: impl FnMut(usize, Errno),
    ) -> nix::Result<Self> {
        let dummy = for_member(attr::counter(EventCode::DUMMY, Privileges::USER));
        // The leader starts disabled, because a member that joins a running group may not start
        // until its thread next switches.
        let mut disabled_dummy = dummy;
        disabled_dummy.set_disabled(1);
        disabled_dummy.read_format |= u64::from(sys::PERF_FORMAT_GROUP | sys::PERF_FORMAT_ID);
        let leader = kernel.open_event(&disabled_dummy, tid, None)?;

        let open_member = |attr: &Attr| kernel.open_in_group(attr, tid, None, Some(leader.as_fd()));
        let mut members = Vec::new();
        for (index, attr) in attrs.enumerate() {
            members.push(match open_member(&for_member(attr)) {
                Ok(member) => member,
                Err(errno) => {
                    on_refusal(index, errno);
                    open_member(&dummy)?
                }
            });
        }
        kernel.enable(leader.as_fd())?;
        let id = kernel.event_id(leader.as_raw_fd()).ok_or(Errno::ENOTTY)?;
        Ok(Self { kernel, leader, id, members, has_lent_members: AtomicBool::new(false) })
    }

    /// Returns the members' descriptors, for the group's thread to map their pages.
    pub fn lend_members(&self) -> Vec<RawFd> {
        self.has_lent_members.store(true, Relaxed);
        self.members.iter().map(AsRawFd::as_raw_fd).collect()
    }

    /// Fills `reading`. Returns false if the read fails, or if `reading` has the wrong length.
    pub fn read(&self, reading: &mut [u64]) -> bool {
        read_through(self.kernel, self.leader.as_raw_fd(), self.id, reading)
    }
}

impl Drop for Group {
    /// Frees the PMU counters of members that outlive their descriptors.
    fn drop(&mut self) {
        if self.has_lent_members.load(Relaxed) {
            for event in [&self.leader].into_iter().chain(&self.members) {
                let _ = self.kernel.disable(event.as_fd());
            }
        }
    }
}

/// Fills `reading` on a thread of the job. Returns false if the descriptor turns out not to be that group.
///
/// The caller checks the descriptor first, since a read would take data from any file that the job
/// has given the same number.
pub fn read_in_job(leader: &JobTableEvent, reading: &mut [u64]) -> bool {
    read_through(&Linux, leader.number(), leader.id, reading)
}

fn for_member(mut attr: Attr) -> Attr {
    attr.set_inherit(0);
    attr::as_group_member(&mut attr);
    attr
}

/// This is generic so that the edge of a region pays for no dynamic call.
fn read_through<K: Kernel + ?Sized>(kernel: &K, leader: RawFd, id: u64, reading: &mut [u64]) -> bool {
    let (times, counts) = reading.split_at_mut(TIME_WORDS);
    let mut buffer = [MaybeUninit::uninit(); HEADER_WORDS + MEMBER_WORDS * MAX_EVENTS];
    let Some(buffer) = buffer.get_mut(..HEADER_WORDS + MEMBER_WORDS * counts.len()) else { return false };
    let Some(words) = kernel.read_group(leader, buffer) else { return false };
    times.copy_from_slice(&words[1..=TIME_WORDS]);
    for (count, [value, _id]) in counts.iter_mut().zip(words[HEADER_WORDS..].as_chunks().0) {
        *count = *value;
    }
    words[LEADER_ID_INDEX] == id
}
