//! Counters of one thread that are read together, with one call.
//!
//! The leader counts nothing. So whoever still holds it when the others have been closed holds no
//! breakpoint register and no slot of the PMU.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings as sys;
use perftap_common::event::{Code, MAX_EVENTS};
use perftap_common::process::Tid;

use super::attr::{self, Sees};
use super::{Attr, Kernel, held};

/// A reading is the time enabled, the time running, and then each member's count.
pub const TIMES: usize = 2;

/// The kernel gives the number of events, the times, and a count and an id for each event.
const HEAD_WORDS: usize = 5;

pub struct Group {
    pub leader: OwnedFd,
    pub id: u64,
    pub members: Vec<OwnedFd>,
}

impl Group {
    /// A member that is refused is told to `refused` by its place, and counts nothing.
    pub fn open(
        kernel: &dyn Kernel,
        tid: Tid,
        members: impl Iterator<Item = Attr>,
        mut refused: impl FnMut(usize, Errno),
    ) -> nix::Result<Self> {
        let for_one_thread = |mut attr: Attr| {
            attr.set_inherit(0);
            attr.read_format |= u64::from(sys::PERF_FORMAT_GROUP | sys::PERF_FORMAT_ID);
            attr
        };
        let nothing = for_one_thread(attr::counter(Code::DUMMY, Sees::USER));
        // Members that join a running group may not start until its thread next switches.
        let mut waiting = nothing;
        waiting.set_disabled(1);
        let leader = kernel.open_event(&waiting, tid, None)?;
        let join = |attr: &Attr| kernel.open_in_group(attr, tid, None, Some(leader.as_fd()));
        let members = members.enumerate().map(|(place, attr)| {
            join(&for_one_thread(attr))
                .inspect_err(|errno| refused(place, *errno))
                .or_else(|_| join(&nothing))
        });
        let members = members.collect::<nix::Result<_>>()?;
        kernel.enable(leader.as_fd())?;
        Ok(Self { id: held::event_id(leader.as_raw_fd()).ok_or(Errno::ENOTTY)?, leader, members })
    }
}

/// Fills `reading`, unless `leader` turns out not to be the group with that `id` and size.
pub fn read(leader: RawFd, id: u64, reading: &mut [u64]) -> bool {
    let mut buffer = [std::mem::MaybeUninit::<u64>::uninit(); HEAD_WORDS + 2 * MAX_EVENTS];
    let Some(buffer) = buffer.get_mut(..HEAD_WORDS + 2 * (reading.len() - TIMES)) else { return false };
    let bytes = size_of_val(buffer);
    // Not libc's `read`, which is a point where the job could cancel its thread.
    // SAFETY: the kernel writes at most `bytes`, which the buffer has.
    if unsafe { libc::syscall(libc::SYS_read, leader, buffer.as_mut_ptr(), bytes) } != bytes as _ {
        return false;
    }
    // SAFETY: the kernel has written all of it.
    let words = unsafe { std::slice::from_raw_parts(buffer.as_ptr().cast::<u64>(), buffer.len()) };
    let counts = words[1..=TIMES].iter().chain(words[HEAD_WORDS..].iter().step_by(2));
    reading.iter_mut().zip(counts).for_each(|(place, count)| *place = *count);
    words[HEAD_WORDS - 1] == id
}
