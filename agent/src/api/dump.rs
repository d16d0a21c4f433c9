//! Takes dumps from outside a job. Only the `perftap` command and its library use this.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::control::Slot;
use perftap_common::process::{Pid, ProcessId, Stat};
use perftap_common::recording::codec::Frames;
use perftap_common::recording::dump::Dump;
use perftap_common::recording::frame::Frame;
use perftap_common::settings::Launch;

use super::probe;
use crate::kernel::Linux;
use crate::proc::tasks::threads_of;
use crate::proc::tree::{ListedProcess, ProcessTree};
use crate::sources::dump::{self, DumpSettings};
use crate::sources::regions::{RegionClient, ThreadRequest};

/// How long an agent may take to start the thread that answers requests.
const SERVER_TIMEOUT: Duration = Duration::from_millis(500);
const SERVER_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_DUMP_BYTES: u64 = 64 << 20;

/// Returns the living processes at and below `root`, each parent before its children. With `has_orphans`, they
/// include those of the job that have lost their parents.
pub fn list_tree(root: ProcessId, has_orphans: bool) -> Vec<Stat> {
    let launch = Launch::carried_by(&perftap_common::process::environ(root.pid)).filter(|_| has_orphans);
    let tree = ProcessTree::new(root, launch);
    let roots = if has_orphans { tree.roots(&Linux) } else { vec![root] };
    tree.list(&Linux, &roots)
        .processes
        .into_iter()
        .map(|process| process.stat)
        .filter(|stat| !stat.has_ended())
        .collect()
}

/// Takes dumps under this process's seccomp filters.
#[derive(Clone, Copy)]
pub struct Dumper(DumpSettings);

impl Dumper {
    /// `timeout` is how long to wait for the samples of running threads.
    pub fn new(timeout: Duration) -> Self {
        Self(DumpSettings { may_read: probe::may_read_memory(), kernel: probe::safe_kernel(), timeout })
    }

    /// Returns a dump that has an entry for each of `processes`.
    pub fn take(&self, processes: &[Stat]) -> Dump {
        let list =
            |stat: &Stat| ListedProcess { stat: stat.clone(), threads: threads_of(&Linux, stat.id.pid) };
        dump::take(&Vec::from_iter(processes.iter().map(list)), self.0)
    }
}

/// Has the agent of `slot` dump a process that it covers. The board must have asked the agents for their servers.
pub fn ask_agent(slot: &Slot, pid: Pid) -> Option<Dump> {
    let (client, began) = (RegionClient::new(slot).ok()?, Instant::now());
    let mut reply = loop {
        match client.request(ThreadRequest::Dump(pid)) {
            Err(Errno::ECONNREFUSED) if began.elapsed() < SERVER_TIMEOUT => {
                std::thread::sleep(SERVER_POLL_INTERVAL)
            }
            outcome => break outcome.ok()?,
        }
    };
    let mut bytes = Vec::new();
    File::from(reply.descriptors.pop()?).take(MAX_DUMP_BYTES).read_to_end(&mut bytes).ok()?;
    match Frame::decode(&Frames::of(&bytes).ok()?.next()?.ok()?).ok()?? {
        Frame::Dump(dump) if dump.is_valid() => Some(*dump),
        _ => None,
    }
}
