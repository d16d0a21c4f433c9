//! Follows the executable mappings of every measured process, and answers the unwinder's lookups.

use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, JitNames, Location, Mark, Module};

use super::address_space::{AddressSpace, Backing, Mapping};
use super::held_file::HeldFile;
use super::interner::Interner;
use super::jit::{JitCode, SampledAddress};
use super::kernel_code::KernelCode;
use super::module_cache::ModuleCache;
use super::moved_code;
use super::process_memory::ProcessMemory;
use crate::kernel::Kernel;
use crate::perf::record::PerfRecord;
use crate::proc::Address;
use crate::proc::tasks::read_stat;
use crate::runtime::QuickMap;
use crate::unwind::{Arch, CodeLookup, CodePoint, Inferences, PlainPoint};

/// A short program's file may be removed before its samples have filled a ring. Programs are started in bursts,
/// so after a mapping the rings are searched for more, at intervals that grow between these bounds. The last
/// search also closes the files that were opened.
const MIN_MAPPING_DELAY: Duration = Duration::from_millis(4);
const MAX_MAPPING_DELAY: Duration = Duration::from_millis(300);
/// The interval is the time since the last mapping divided by this.
const MAPPING_DELAY_DIVISOR: u32 = 4;

/// The code of all measured processes. Each address space is read from `/proc` once, and then kept up
/// to date from the tracker's records.
pub struct CodeMap {
    kernel: &'static dyn Kernel,
    spaces: QuickMap<Pid, AddressSpace>,
    modules: ModuleCache,
    kernel_code: KernelCode,
    jit: JitCode,
    memory: ProcessMemory,
    inferences: Inferences,
    /// When a file was last mapped, as far as is known. The start of a process counts as such a time.
    last_mapping_ns: u64,
    /// Whether records were ever lost, so that some samples may have no names.
    pub has_lost_mappings: bool,
}

impl CodeMap {
    pub fn new(kernel: &'static dyn Kernel, processes: impl Iterator<Item = Pid>) -> Self {
        let mut code_map = Self {
            kernel,
            spaces: QuickMap::default(),
            modules: ModuleCache::new(kernel),
            kernel_code: KernelCode::default(),
            jit: JitCode::new(kernel),
            memory: ProcessMemory::new(kernel),
            inferences: Inferences::default(),
            last_mapping_ns: 0,
            has_lost_mappings: false,
        };
        for pid in processes {
            code_map.read_address_space(pid);
        }
        code_map
    }

    /// Updates the address spaces with a record of the tracker.
    pub fn apply_record(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        match *record {
            PerfRecord::Mmap { pid, start, length, offset, file, path } => {
                self.add_mapping(
                    pid,
                    Mapping::new(start, length, FileOffset(offset), file, path, time_ns),
                    time_ns,
                );
            }
            PerfRecord::Comm { task, by_exec: true, .. }
                if self.spaces.get(&task.pid).is_none_or(|space| time_ns >= space.known_since_ns) =>
            {
                self.spaces.insert(task.pid, AddressSpace::empty(time_ns));
                self.jit.note_exec(task.pid);
                self.memory.forget(task.pid);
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

    fn add_mapping(&mut self, pid: Pid, mapping: Mapping, time_ns: u64) {
        if let Backing::File(file) = &mapping.backing {
            self.modules.recent_files.add(self.kernel, pid, &mapping, file);
            // A runtime that keeps its code in a memfd never stops mapping it.
            if !file.is_memfd() {
                self.last_mapping_ns = time_ns;
            }
        }
        let Some(space) = self.spaces.get_mut(&pid).filter(|space| time_ns >= space.known_since_ns) else {
            return;
        };
        let is_file = |mapping: &Mapping| matches!(mapping.backing, Backing::File(_));
        let (start, replaces_file) =
            (mapping.start, !is_file(&mapping) && space.find(mapping.start).is_some_and(is_file));
        space.map(mapping);
        // The file may just have been unmapped, which is not reported. Only `/proc` can tell.
        if replaces_file && let Ok(maps) = self.kernel.read(&format!("/proc/{pid}/maps")) {
            moved_code::recognize_all(space, pid, &maps, time_ns, &mut self.memory);
        } else {
            moved_code::recognize_copy(space, pid, start, &mut self.memory);
        }
    }

    /// Returns how soon the rings should be searched for new mappings, if they should.
    pub fn mapping_delay(&self) -> Option<Duration> {
        let age = Duration::from_nanos(clock::monotonic_ns().saturating_sub(self.last_mapping_ns));
        Some((age / MAPPING_DELAY_DIVISOR).max(MIN_MAPPING_DELAY)).filter(|delay| *delay <= MAX_MAPPING_DELAY)
    }

    fn read_address_space(&mut self, pid: Pid) -> Option<()> {
        let now_ns = clock::monotonic_ns();
        let stat = read_stat(self.kernel, pid)?;
        self.last_mapping_ns = self.last_mapping_ns.max(now_ns.saturating_sub(stat.id.age_ns()));
        let maps = self.kernel.read(&format!("/proc/{pid}/maps")).ok()?;
        let mut space = AddressSpace::from_maps(&maps, now_ns, stat.threads, stat.parent);
        moved_code::recognize_all(&mut space, pid, &maps, now_ns, &mut self.memory);
        self.spaces.insert(pid, space);
        Some(())
    }

    /// Returns a process's address space, unless that was read from `/proc` after `time_ns` and so has
    /// the change already.
    fn space_to_update(&mut self, pid: Pid, time_ns: u64) -> Option<&mut AddressSpace> {
        self.spaces.get_mut(&pid).filter(|space| time_ns >= space.known_since_ns)
    }

    /// Reads a process's address space again, because it may have called `exec` unreported.
    pub fn replace_mappings(&mut self, pid: Pid) {
        self.forget_process(pid);
        self.read_address_space(pid);
    }

    /// Adds the code that a process has mapped unreported.
    pub fn add_missed_mappings(&mut self, pid: Pid) {
        if let Some(space) = self.spaces.get_mut(&pid)
            && let Ok(maps) = self.kernel.read(&format!("/proc/{pid}/maps"))
        {
            let now_ns = clock::monotonic_ns();
            space.add_from_maps(&maps, now_ns);
            moved_code::recognize_all(space, pid, &maps, now_ns, &mut self.memory);
        }
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.spaces.remove(&pid);
        self.jit.note_exit(pid);
        self.memory.forget(pid);
    }

    /// Drops all address spaces, because records were lost. Each is read again when it is next needed,
    /// and samples from before that get no names.
    pub fn invalidate_mappings(&mut self) {
        self.spaces.clear();
        self.has_lost_mappings = true;
    }

    /// Forgets the numbers of modules and locations, because the recording's tables have started anew.
    pub fn forget_locations(&mut self) {
        let mut new = Self::new(self.kernel, self.spaces.keys().copied());
        new.has_lost_mappings = self.has_lost_mappings;
        new.last_mapping_ns = self.last_mapping_ns;
        std::mem::swap(&mut new.jit, &mut self.jit);
        new.jit.forget_locations();
        *self = new;
    }

    /// Returns the names that earlier samples of generated code have got since the last call. `is_last` says
    /// that no other call follows.
    pub fn take_jit_names(&mut self, is_last: bool) -> JitNames {
        self.jit.take_names(is_last, &mut self.memory)
    }

    /// Returns a message for each limit that has left JIT code without names.
    pub fn caveats(&self) -> Vec<String> {
        self.jit.caveats()
    }

    /// Returns the file of a sampled module, if it is still open. Its path may lead to another file by now.
    pub fn module_file(&self, module: &Module) -> Option<HeldFile> {
        self.modules.file(module)
    }

    /// Marks the end of a pass over the rings. Each perf map is checked for changes at most once in a pass.
    pub fn end_pass(&mut self) {
        self.jit.end_pass();
        self.modules.recent_files.close_old(clock::monotonic_ns());
    }

    /// Has the kernel map the pages of a thread's stack from `end` on, where a sample's copy of it has ended.
    pub fn fault_in_stack(&mut self, pid: Pid, end: Address) {
        self.memory.fault_in_stack(pid, end);
    }

    /// Returns the executable mappings of a process, in the order of their addresses.
    pub fn mappings_of(&self, pid: Pid) -> impl Iterator<Item = &Mapping> {
        self.spaces.get(&pid).into_iter().flat_map(AddressSpace::mappings)
    }

    /// Returns the number of the location of a kernel address.
    #[inline]
    pub fn kernel_location(&mut self, address: Address, interner: &mut Interner) -> u32 {
        self.kernel_code.location(self.kernel, address, interner)
    }

    /// Returns the code of one process as it was at `time_ns`, for unwinding one sample.
    pub fn process_code<'a>(
        &'a mut self,
        pid: Pid,
        time_ns: u64,
        interner: &'a mut Interner,
    ) -> impl CodeLookup + 'a {
        if !self.spaces.contains_key(&pid) {
            self.read_address_space(pid);
        }
        ProcessCode {
            pid,
            time_ns,
            space: self.spaces.get(&pid).filter(|space| time_ns >= space.known_since_ns),
            last_mapping: None,
            modules: &mut self.modules,
            jit: &mut self.jit,
            memory: &mut self.memory,
            inferences: &mut self.inferences,
            interner,
        }
    }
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
    jit: &'a mut JitCode,
    memory: &'a mut ProcessMemory,
    inferences: &'a mut Inferences,
    interner: &'a mut Interner,
}

impl<'a> ProcessCode<'a> {
    #[inline]
    fn mapping_at(&mut self, address: Address) -> Option<&'a Mapping> {
        if !self.last_mapping.is_some_and(|last| (last.start..last.end).contains(&address)) {
            self.last_mapping = self.space?.find(address);
        }
        self.last_mapping
    }
}

impl CodeLookup for ProcessCode<'_> {
    fn look_up(&mut self, address: Address) -> Option<CodePoint> {
        let (space, mapping) = (self.space?, self.mapping_at(address)?);
        if let Backing::File(file) = &mapping.backing
            && let Some(point) =
                self.modules.look_up(self.pid, mapping, file, address, self.time_ns, self.interner)
        {
            return Some(point);
        }
        let sampled = SampledAddress { pid: self.pid, space, address, time_ns: self.time_ns };
        Some(self.jit.look_up(sampled, self.memory, self.interner))
    }

    #[inline]
    fn look_up_plain(&mut self, arch: Arch, address: Address) -> Option<PlainPoint> {
        let mapping = self.mapping_at(address)?;
        let Backing::File(file) = &mapping.backing else { return None };
        if let Some(Some(module)) = file.module.get()
            && let Some(cached) = self.modules.cached(*module, mapping.offset_of(address))
        {
            return cached.plain;
        }
        let point = self.modules.look_up(self.pid, mapping, file, address, self.time_ns, self.interner)?;
        PlainPoint::of(arch, point.location, &point.step)
    }

    fn unknown_location(&mut self) -> u32 {
        self.interner.intern_location(Location::Unknown)
    }

    fn mark(&mut self, mark: Mark) -> u32 {
        self.interner.intern_location(Location::Mark(mark))
    }

    fn read(&mut self, address: Address, length: u64) -> Option<Vec<u8>> {
        if let Some(mapping) = self.space?.find(address)
            && let Backing::File(file) = &mapping.backing
            && let Some(Some(module)) = file.module.get()
            && let Some(bytes) = self.modules.read(*module, mapping.offset_of(address), length)
        {
            return Some(bytes);
        }
        self.memory.read(self.pid, address, length)
    }

    fn inferences(&mut self) -> &mut Inferences {
        self.inferences
    }
}
