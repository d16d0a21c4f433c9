//! Gives a location to each address of generated code: its function's name if a perf map has it, and otherwise
//! the address itself, whose name is recorded when it becomes known.

use std::fs::File;
use std::io::{BufReader, Read, Seek};

use perftap_common::clock;
use perftap_common::jit::{Naming, jitdump};
use perftap_common::process::Pid;
use perftap_common::recording::frame::{GeneratedCode, JitNames, JitRuntime, JitdumpFile, Location};

use super::perf_maps::PerfMaps;
use super::unnamed::{Check, UnnamedAddresses};
use crate::code::address_space::{AddressSpace, MappedFile};
use crate::code::interner::Interner;
use crate::code::module_files::open_by_any_name;
use crate::code::process_memory::ProcessMemory;
use crate::kernel::Kernel;
use crate::proc::Address;
use crate::runtime::QuickMap;
use crate::unwind::{CodePoint, Step};

/// The limit on addresses that wait for a name, over all processes. Each takes 72 bytes.
const MAX_UNNAMED: usize = 100_000;
/// This many pages of code are searched for replaced functions at each checkpoint, over all processes.
const PAGES_PER_CHECKPOINT: usize = 256;
/// The agent holds this many jitdumps open, and reads none that is longer than this. The controller reads the others.
const MAX_HELD_JITDUMPS: usize = 8;
const MAX_JITDUMP_BYTES: u64 = 64 << 20;

/// An address on the stack of a sample.
#[derive(Clone, Copy)]
pub struct SampledAddress<'a> {
    pub pid: Pid,
    pub space: &'a AddressSpace,
    pub address: Address,
    pub time_ns: u64,
}

/// A process that has had addresses without a name.
struct WaitingProcess {
    runtime: JitRuntime,
    addresses: UnnamedAddresses,
    jitdump: Option<File>,
    /// The version of its perf map that has been searched for the addresses.
    searched_version: u32,
    may_have_ended: bool,
    /// Whether a late map has named code that could not be checked for replacement.
    has_unchecked_names: bool,
}

/// The generated code of all measured processes.
pub struct JitCode {
    kernel: &'static dyn Kernel,
    perf_maps: PerfMaps,
    waiting: QuickMap<Pid, WaitingProcess>,
    /// The number of addresses in `waiting`, or more than that until the next checkpoint.
    unnamed: usize,
    has_overflowed: bool,
    has_late_names: bool,
    has_unchecked_names: bool,
    /// What the recording does not have yet.
    unwritten: JitNames,
}

impl JitCode {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            perf_maps: PerfMaps::new(kernel),
            waiting: QuickMap::default(),
            unnamed: 0,
            has_overflowed: false,
            has_late_names: false,
            has_unchecked_names: false,
            unwritten: JitNames::default(),
        }
    }

    pub fn look_up(
        &mut self,
        sampled: SampledAddress<'_>,
        memory: &mut ProcessMemory,
        interner: &mut Interner,
    ) -> CodePoint {
        let SampledAddress { pid, space, address, time_ns } = sampled;
        if let Some(point) = self.perf_maps.look_up(pid, space.parent, address, time_ns, interner) {
            return point;
        }
        // A function that is listed, and yet gives no name, may have come after the sample.
        let code = if self.perf_maps.lists(pid, address) { None } else { self.keep(sampled, memory) };
        let location = interner.intern_location(Location::Generated(code.unwrap_or(GeneratedCode::NAMELESS)));
        CodePoint { location, step: Step::frame_pointer() }
    }

    /// Keeps an address until it gets a name. Returns `None` if there is no room for it.
    fn keep(&mut self, sampled: SampledAddress<'_>, memory: &mut ProcessMemory) -> Option<GeneratedCode> {
        let SampledAddress { pid, space, address, time_ns } = sampled;
        let is_up_to_date =
            |process: &WaitingProcess| process.runtime.jitdump.is_some() || space.jitdump.is_none();
        if !self.waiting.get(&pid).is_some_and(is_up_to_date) {
            self.add_process(pid, space.jitdump.as_deref());
        }
        let process = self.waiting.get_mut(&pid)?;
        let new = GeneratedCode { pid, address: address.0, time_ns };
        if let Some(known) = process.addresses.find(new, process.runtime.jitdump.is_some(), memory) {
            return Some(known);
        }
        if self.unnamed >= MAX_UNNAMED {
            self.has_overflowed = true;
            return None;
        }
        self.unnamed += 1;
        process.addresses.add(new, memory);
        Some(new)
    }

    /// Tells the recording of a process, or of the jitdump that it has begun since.
    fn add_process(&mut self, pid: Pid, dump: Option<&MappedFile>) {
        let mut runtime = self.perf_maps.runtime(pid);
        let mut jitdump = None;
        if let Some(dump) = dump {
            let offsets = self.kernel.read_text(&format!("/proc/{pid}/timens_offsets")).unwrap_or_default();
            let clock_offset_ns = clock::parse_offset(&offsets, "monotonic").unwrap_or(0);
            runtime.jitdump =
                Some(JitdumpFile { path: dump.path.clone(), inode: dump.number.inode, clock_offset_ns });
            if self.waiting.values().filter(|process| process.jitdump.is_some()).count() < MAX_HELD_JITDUMPS {
                jitdump = open_by_any_name(self.kernel, pid, dump);
            }
        }
        self.unwritten.runtimes.push(runtime.clone());
        let addresses = self.waiting.remove(&pid).map(|earlier| earlier.addresses).unwrap_or_default();
        self.waiting.insert(
            pid,
            WaitingProcess {
                runtime,
                addresses,
                jitdump,
                searched_version: 0,
                may_have_ended: false,
                has_unchecked_names: false,
            },
        );
    }

    /// Notes that a process has called `exec`. Whatever is in its perf map from now on is the new program's.
    pub fn note_exec(&mut self, pid: Pid) {
        if let Some(mut process) = self.waiting.remove(&pid) {
            process.name_last_addresses(&mut self.unwritten);
        }
        self.perf_maps.remove(pid);
    }

    /// Notes that a process may have ended. Its addresses wait for the next checkpoint, which looks for a map
    /// that it has written on its way out.
    pub fn note_exit(&mut self, pid: Pid) {
        match self.waiting.get_mut(&pid) {
            Some(process) => process.may_have_ended = true,
            None => self.perf_maps.remove(pid),
        }
    }

    pub fn end_pass(&mut self) {
        self.perf_maps.end_pass();
    }

    /// Forgets the numbers of locations, because the recording's tables have started anew.
    pub fn forget_locations(&mut self) {
        self.perf_maps.forget_locations();
    }

    /// Looks for the names of the waiting addresses, and returns what the recording does not have yet.
    /// `is_last` says that no checkpoint follows.
    pub fn take_names(&mut self, is_last: bool, memory: &mut ProcessMemory) -> JitNames {
        let Self { perf_maps, waiting, unwritten, has_late_names, has_unchecked_names, unnamed, .. } = self;
        let pages = PAGES_PER_CHECKPOINT.div_ceil(waiting.len().max(1));
        *unnamed = 0;
        waiting.retain(|&pid, process| {
            let has_ended = process.may_have_ended && !process.runtime.process.is_running();
            let is_full = process.addresses.entries.len() >= MAX_UNNAMED / 4;
            if process.runtime.jitdump.is_none() {
                *has_late_names |= process.name_from_map(perf_maps, memory, unwritten);
                *has_unchecked_names |= process.has_unchecked_names;
                for code in process.addresses.remove_replaced(pages, memory) {
                    unwritten.add(code, None);
                }
            }
            if has_ended {
                process.name_last_addresses(unwritten);
                perf_maps.remove(pid);
            } else if process.runtime.jitdump.is_some() && (is_last || is_full) {
                // The runtime may not have written all of its records yet, so the controller gets the rest.
                process.name_from_jitdump(false, unwritten);
                process.addresses = UnnamedAddresses::default();
            }
            *unnamed += process.addresses.entries.len();
            !has_ended
        });
        std::mem::take(unwritten)
    }

    /// Returns a message for each limit that has left code without names.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = self.perf_maps.limits_hit.caveats();
        // The limit has cost no names if the runtime never gives any.
        if self.has_overflowed && self.has_late_names {
            caveats.push(format!(
                "more than {MAX_UNNAMED} addresses waited for a perf map, so some samples have no names; \
                 have the map written earlier"
            ));
        }
        if self.has_unchecked_names {
            caveats.push(
                "the job's memory could not be read, so generated code that was replaced before a perf map listed \
                 it has its successor's name; launch the job with `perftap run`, or measure as root"
                    .into(),
            );
        }
        caveats
    }
}

impl WaitingProcess {
    /// Names the addresses that the perf map has come to list. Returns whether there were any.
    fn name_from_map(
        &mut self,
        maps: &mut PerfMaps,
        memory: &mut ProcessMemory,
        names: &mut JitNames,
    ) -> bool {
        let (pid, entries) = (self.runtime.process.pid, &mut self.addresses.entries);
        let version = maps.version(pid);
        if std::mem::replace(&mut self.searched_version, version) == version {
            return false;
        }
        let count_before = entries.len();
        entries.retain(|entry| {
            let address = Address(entry.code.address);
            if !maps.lists(pid, address) {
                return true;
            }
            let name = match entry.check(memory) {
                Check::Replaced => None,
                // The function that is listed now is the sampled one, whatever was near it before.
                Check::Same => maps.name_at(pid, address, u64::MAX),
                Check::Unknown => maps.name_at(pid, address, entry.code.time_ns),
            };
            self.has_unchecked_names |= name.is_some() && !entry.is_checkable();
            names.add(entry.code, name.as_deref());
            false
        });
        entries.len() < count_before
    }

    /// Settles all addresses of a program that has ended.
    fn name_last_addresses(&mut self, names: &mut JitNames) {
        if self.runtime.jitdump.is_some() {
            self.name_from_jitdump(true, names);
        } else {
            for entry in &self.addresses.entries {
                names.add(entry.code, None);
            }
        }
        self.addresses = UnnamedAddresses::default();
    }

    /// Names the addresses that the jitdump has. If that `is_complete`, the others will never have a name.
    fn name_from_jitdump(&self, is_complete: bool, names: &mut JitNames) -> Option<()> {
        let (mut file, dump) = (self.jitdump.as_ref()?, self.runtime.jitdump.as_ref()?);
        let length = file.metadata().ok()?.len();
        if length > MAX_JITDUMP_BYTES || self.addresses.entries.is_empty() {
            return None;
        }
        let code: Vec<GeneratedCode> = self.addresses.entries.iter().map(|entry| entry.code).collect();
        let mut naming = Naming::new(&code);
        file.rewind().ok()?;
        let mut reader = BufReader::with_capacity(64 << 10, file.take(length));
        jitdump::read(&mut reader, dump.clock_offset_ns, &mut naming).ok()?;
        for (index, code) in code.iter().enumerate() {
            if naming.name(index).is_some() || is_complete {
                names.add(*code, naming.name(index));
            }
        }
        Some(())
    }
}
