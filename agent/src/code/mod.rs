//! Knows what code is at an address of a process, at the time of a sample.

pub mod interner;
pub mod jit;
pub mod modules;
pub mod space;

use std::fs::File;
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Module};

use crate::kernel::Kernel;
use crate::perf::record::Record;
use crate::proc::tree::read_stat;
use crate::runtime::QuickMap;
use crate::unwind::{Code, Place, Step};
use interner::Interner;
use jit::PerfMaps;
use modules::Modules;
use space::{Backing, Mapping, Space};

/// An address in a running process, or in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

pub struct Atlas {
    kernel: &'static dyn Kernel,
    spaces: QuickMap<Pid, Space>,
    modules: Modules,
    perf_maps: PerfMaps,
    kernel_module: Option<u32>,
    pub has_forgotten: bool,
}

impl Atlas {
    pub fn new(kernel: &'static dyn Kernel, processes: impl Iterator<Item = Pid>) -> Self {
        Self {
            kernel,
            spaces: processes.filter_map(|pid| Some((pid, read_space(kernel, pid)?))).collect(),
            modules: Modules::new(kernel),
            perf_maps: PerfMaps::default(),
            kernel_module: None,
            has_forgotten: false,
        }
    }

    pub fn note(&mut self, record: &Record<'_>, time_ns: u64) {
        // What happened before a space was read from /proc is in it already.
        let is_news = |space: &&mut Space| time_ns >= space.known_since_ns;
        match *record {
            Record::Mapped { pid, start, length, offset, inode, path } => {
                if let Some(space) = self.spaces.get_mut(&pid).filter(is_news) {
                    space.map(Mapping::new(start, length, FileOffset(offset), inode, path, time_ns));
                }
            }
            Record::Named { task, by_exec: true, .. } => {
                let old = self.spaces.get(&task.pid);
                if old.is_none_or(|space| time_ns >= space.known_since_ns) {
                    self.spaces.insert(task.pid, Space::empty(time_ns));
                    self.perf_maps.forget(task.pid);
                }
            }
            Record::Born { task, creator } if task.pid == creator.pid => {
                self.spaces
                    .get_mut(&task.pid)
                    .filter(is_news)
                    .into_iter()
                    .for_each(|space| space.threads += 1);
            }
            Record::Born { task, creator } => {
                let inherited =
                    self.spaces.get_mut(&creator.pid).filter(is_news).map(|s| s.forked(creator.pid));
                self.spaces.extend(inherited.map(|space| (task.pid, space)));
            }
            Record::Died(task) => {
                if let Some(space) = self.spaces.get_mut(&task.pid).filter(is_news) {
                    space.threads = space.threads.saturating_sub(1);
                }
                if self.spaces.get(&task.pid).is_none_or(|space| space.threads == 0) {
                    self.spaces.remove(&task.pid);
                    self.perf_maps.forget(task.pid);
                }
            }
            Record::Lost(_) => self.forget(),
            _ => {}
        }
    }

    /// Each space is read again when it is next needed, and samples until then get no names.
    pub fn forget(&mut self) {
        self.spaces.clear();
        self.has_forgotten = true;
    }

    /// One that has given no numbers yet.
    pub fn anew(&self) -> Self {
        let mut atlas = Self::new(self.kernel, self.spaces.keys().copied());
        atlas.has_forgotten = self.has_forgotten;
        atlas.perf_maps.left_out = self.perf_maps.left_out;
        atlas
    }

    /// Says which limits have left code without names.
    pub fn caveats(&self) -> Vec<String> {
        self.perf_maps.left_out.caveats()
    }

    /// The file of a sampled module, if it is still open. Its path may have another by now.
    pub fn file(&self, module: &Module) -> Option<Arc<File>> {
        self.modules.file(module)
    }

    pub fn end_pass(&mut self) {
        self.perf_maps.expire();
    }

    pub fn kernel_location(&mut self, address: Address, interner: &mut Interner) -> u32 {
        let module = *self.kernel_module.get_or_insert_with(|| {
            let boot = self.kernel.read_text("/proc/sys/kernel/random/boot_id");
            let identity = boot.map_or(Identity::Unknown, |boot| Identity::Boot(boot.trim().into()));
            interner.module(Module { path: Module::KERNEL.into(), identity, seen_in: Pid(0) })
        });
        interner.location(Location::Native { module, offset: FileOffset(address.0) })
    }

    /// The code of one process, as it was at `time_ns`.
    pub fn of<'a>(&'a mut self, pid: Pid, time_ns: u64, interner: &'a mut Interner) -> impl Code + 'a {
        if !self.spaces.contains_key(&pid) {
            self.spaces.extend(read_space(self.kernel, pid).map(|space| (pid, space)));
        }
        ProcessCode {
            pid,
            time_ns,
            space: self.spaces.get(&pid).filter(|space| time_ns >= space.known_since_ns),
            last_mapping: None,
            modules: &mut self.modules,
            perf_maps: &mut self.perf_maps,
            interner,
        }
    }
}

fn read_space(kernel: &dyn Kernel, pid: Pid) -> Option<Space> {
    let now_ns = clock::monotonic_ns();
    let stat = read_stat(kernel, pid)?;
    let maps = kernel.read(&format!("/proc/{pid}/maps")).ok()?;
    Some(Space::from_maps(&maps, now_ns, stat.threads, stat.parent))
}

struct ProcessCode<'a> {
    pid: Pid,
    time_ns: u64,
    space: Option<&'a Space>,
    /// Most callers are in the same module as their callees.
    last_mapping: Option<&'a Mapping>,
    modules: &'a mut Modules,
    perf_maps: &'a mut PerfMaps,
    interner: &'a mut Interner,
}

impl Code for ProcessCode<'_> {
    fn place(&mut self, address: Address) -> Option<Place> {
        let space = self.space?;
        let again = self.last_mapping.filter(|last| (last.start..last.end).contains(&address));
        let mapping = *self.last_mapping.insert(again.or_else(|| space.find(address))?);
        if let Backing::File(file) = &mapping.backing
            && let Some(place) = self.modules.place(self.pid, mapping, file, address, self.interner)
        {
            return Some(place);
        }
        let function = self.perf_maps.find(self.pid, space.parent, address, self.time_ns, self.interner);
        Some(function.unwrap_or_else(|| Place { location: self.unknown(), step: Step::frame_pointer() }))
    }

    fn unknown(&mut self) -> u32 {
        self.interner.location(Location::Unknown)
    }
}
