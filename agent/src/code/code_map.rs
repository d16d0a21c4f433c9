//! Follows the executable mappings of every measured process, and answers the unwinder's lookups.

use std::fs::File;
use std::sync::Arc;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location, Mark, Module};

use super::address_space::{AddressSpace, Backing, Mapping};
use super::interner::Interner;
use super::jit::perf_maps::PerfMaps;
use super::module_cache::ModuleCache;
use crate::kernel::Kernel;
use crate::perf::record::PerfRecord;
use crate::proc::Address;
use crate::proc::tasks::read_stat;
use crate::runtime::QuickMap;
use crate::unwind::{CodeLookup, CodePoint, Step};

/// The code of all measured processes. Each address space is read from `/proc` once, and then kept up
/// to date from the tracker's records.
pub struct CodeMap {
    kernel: &'static dyn Kernel,
    spaces: QuickMap<Pid, AddressSpace>,
    modules: ModuleCache,
    perf_maps: PerfMaps,
    /// The number of the module that stands for the kernel, once a sample has needed it.
    kernel_module: Option<u32>,
    /// Whether records were ever lost, so that some samples may have no names.
    pub has_lost_mappings: bool,
}

impl CodeMap {
    pub fn new(kernel: &'static dyn Kernel, processes: impl Iterator<Item = Pid>) -> Self {
        Self {
            kernel,
            spaces: processes.filter_map(|pid| Some((pid, read_address_space(kernel, pid)?))).collect(),
            modules: ModuleCache::new(kernel),
            perf_maps: PerfMaps::default(),
            kernel_module: None,
            has_lost_mappings: false,
        }
    }

    /// Updates the address spaces with a record of the tracker.
    pub fn apply_record(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        match *record {
            PerfRecord::Mmap { pid, start, length, offset, inode, path } => {
                if let Some(space) = self.space_to_update(pid, time_ns) {
                    space.map(Mapping::new(start, length, FileOffset(offset), inode, path, time_ns));
                }
            }
            PerfRecord::Comm { task, by_exec: true, .. }
                if self.spaces.get(&task.pid).is_none_or(|space| time_ns >= space.known_since_ns) =>
            {
                self.spaces.insert(task.pid, AddressSpace::empty(time_ns));
                self.perf_maps.remove(task.pid);
            }
            PerfRecord::Fork { task, creator } if task.pid == creator.pid => {
                if let Some(space) = self.space_to_update(task.pid, time_ns) {
                    space.threads += 1;
                }
            }
            PerfRecord::Fork { task, creator } => {
                if let Some(parent_space) = self.space_to_update(creator.pid, time_ns) {
                    let space = parent_space.fork(creator.pid);
                    self.spaces.insert(task.pid, space);
                }
            }
            PerfRecord::Exit(task) => {
                if let Some(space) = self.space_to_update(task.pid, time_ns) {
                    space.threads = space.threads.saturating_sub(1);
                }
                if self.spaces.get(&task.pid).is_none_or(|space| space.threads == 0) {
                    self.forget_process(task.pid);
                }
            }
            PerfRecord::Lost(_) => self.invalidate_mappings(),
            _ => {}
        }
    }

    /// Returns a process's address space, unless that was read from `/proc` after `time_ns` and so has
    /// the change already.
    fn space_to_update(&mut self, pid: Pid, time_ns: u64) -> Option<&mut AddressSpace> {
        self.spaces.get_mut(&pid).filter(|space| time_ns >= space.known_since_ns)
    }

    /// Reads a process's address space again, because it may have called `exec` unreported.
    pub fn replace_mappings(&mut self, pid: Pid) {
        self.forget_process(pid);
        self.spaces.extend(read_address_space(self.kernel, pid).map(|space| (pid, space)));
    }

    /// Adds the code that a process has mapped unreported.
    pub fn add_missed_mappings(&mut self, pid: Pid) {
        if let Some(space) = self.spaces.get_mut(&pid)
            && let Ok(maps) = self.kernel.read(&format!("/proc/{pid}/maps"))
        {
            space.add_from_maps(&maps, clock::monotonic_ns());
        }
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.spaces.remove(&pid);
        self.perf_maps.remove(pid);
    }

    /// Drops all address spaces, because records were lost. Each is read again when it is next needed,
    /// and samples from before that get no names.
    pub fn invalidate_mappings(&mut self) {
        self.spaces.clear();
        self.has_lost_mappings = true;
    }

    /// Returns a map of the same processes that holds no numbers yet, for use with a new interner.
    pub fn for_new_interner(&self) -> Self {
        let mut code_map = Self::new(self.kernel, self.spaces.keys().copied());
        code_map.has_lost_mappings = self.has_lost_mappings;
        code_map.perf_maps.limits_hit = self.perf_maps.limits_hit;
        code_map
    }

    /// Returns a message for each limit that has left JIT code without names.
    pub fn caveats(&self) -> Vec<String> {
        self.perf_maps.limits_hit.caveats()
    }

    /// Returns the file of a sampled module, if it is still open. Its path may lead to another file by now.
    pub fn module_file(&self, module: &Module) -> Option<Arc<File>> {
        self.modules.file(module)
    }

    /// Marks the end of a pass over the rings. Each perf map is checked for changes at most once in a pass.
    pub fn end_pass(&mut self) {
        self.perf_maps.end_pass();
    }

    /// Returns the executable mappings of a process, in the order of their addresses.
    pub fn mappings_of(&self, pid: Pid) -> impl Iterator<Item = &Mapping> {
        self.spaces.get(&pid).into_iter().flat_map(AddressSpace::mappings)
    }

    /// Returns the number of the location of a kernel address.
    pub fn kernel_location(&mut self, address: Address, interner: &mut Interner) -> u32 {
        let module = *self.kernel_module.get_or_insert_with(|| {
            let boot_id = self.kernel.read_text("/proc/sys/kernel/random/boot_id");
            let identity = boot_id.map_or(Identity::Unknown, |id| Identity::Boot(id.trim().into()));
            interner.add_module(Module { path: Module::KERNEL.into(), identity, seen_in: Pid(0) })
        });
        interner.intern_location(Location::Native { module, offset: FileOffset(address.0) })
    }

    /// Returns the code of one process as it was at `time_ns`, for unwinding one sample.
    pub fn process_code<'a>(
        &'a mut self,
        pid: Pid,
        time_ns: u64,
        interner: &'a mut Interner,
    ) -> impl CodeLookup + 'a {
        if !self.spaces.contains_key(&pid)
            && let Some(space) = read_address_space(self.kernel, pid)
        {
            self.spaces.insert(pid, space);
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

fn read_address_space(kernel: &dyn Kernel, pid: Pid) -> Option<AddressSpace> {
    let now_ns = clock::monotonic_ns();
    let stat = read_stat(kernel, pid)?;
    let maps = kernel.read(&format!("/proc/{pid}/maps")).ok()?;
    Some(AddressSpace::from_maps(&maps, now_ns, stat.threads, stat.parent))
}

/// The code of one process at the time of one sample.
struct ProcessCode<'a> {
    pid: Pid,
    time_ns: u64,
    /// This is `None` if the process's mappings at that time are not known.
    space: Option<&'a AddressSpace>,
    /// The mapping of the previous lookup, since most callers are in the same module as their callees.
    last_mapping: Option<&'a Mapping>,
    modules: &'a mut ModuleCache,
    perf_maps: &'a mut PerfMaps,
    interner: &'a mut Interner,
}

impl CodeLookup for ProcessCode<'_> {
    fn look_up(&mut self, address: Address) -> Option<CodePoint> {
        let space = self.space?;
        let mapping = match self.last_mapping {
            Some(last) if (last.start..last.end).contains(&address) => last,
            _ => space.find(address)?,
        };
        self.last_mapping = Some(mapping);
        if let Backing::File(file) = &mapping.backing
            && let Some(point) = self.modules.look_up(self.pid, mapping, file, address, self.interner)
        {
            return Some(point);
        }
        let in_jit_code =
            self.perf_maps.look_up(self.pid, space.parent, address, self.time_ns, self.interner);
        in_jit_code
            .or_else(|| Some(CodePoint { location: self.unknown_location(), step: Step::frame_pointer() }))
    }

    fn unknown_location(&mut self) -> u32 {
        self.interner.intern_location(Location::Unknown)
    }

    fn mark(&mut self, mark: Mark) -> u32 {
        self.interner.intern_location(Location::Mark(mark))
    }
}
