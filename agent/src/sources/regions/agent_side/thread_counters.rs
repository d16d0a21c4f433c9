//! The open counters of a thread that has regions, and the replies that give them to that thread.

use std::os::fd::AsRawFd;

use perftap_common::process::Tid;

use crate::kernel::group::Group;
use crate::sources::regions::shared::protocol::Reply;

/// The open counter groups of one thread.
pub struct ThreadCounters {
    pub tid: Tid,
    pub groups: Vec<ThreadGroup>,
    /// The index of the group that the thread may read in user space.
    pub mappable_group: Option<usize>,
}

pub struct ThreadGroup {
    /// The number of words that the group has in a reading.
    pub width: usize,
    /// This is `None` if the group could not be opened, and it then reads as zeros.
    pub group: Option<Group>,
}

impl ThreadCounters {
    /// Takes a reading, whose first word is `time_ns`.
    pub fn read(&self, time_ns: u64) -> Vec<u64> {
        let mut reading = vec![time_ns];
        for ThreadGroup { width, group } in &self.groups {
            let start = reading.len();
            reading.resize(start + width, 0);
            if let Some(group) = group {
                group.read(&mut reading[start..]);
            }
        }
        reading
    }

    /// Returns the reply that gives these counters to their thread.
    pub fn join_reply(&self, generation: u64) -> Reply {
        let mut reply = Reply { words: vec![generation], descriptors: Vec::new() };
        for ThreadGroup { width, group } in &self.groups {
            reply.words.extend([*width as u64, group.as_ref().map_or(0, |group| group.id)]);
            if let Some(group) = group {
                reply.descriptors.push(group.leader.as_raw_fd());
            }
        }
        reply.words.extend(self.mappable_group.map(|index| index as u64));
        reply
    }

    /// Returns the reply that lets the thread map the pages of a group's members.
    pub fn members_reply(&self) -> Option<Reply> {
        let group = self.groups[self.mappable_group?].group.as_ref()?;
        Some(Reply { words: vec![group.id], descriptors: group.lend_members() })
    }
}
