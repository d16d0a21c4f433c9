//! Unwinds the kernel's samples, and interns their stacks in the recording's tables. Only locations
//! remain of a sample, so none of the job's data reaches the recording.

use std::sync::Arc;
use std::time::Duration;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{self, CutCause, JitNames, Location, Module, Profile, ThreadEntry};

use super::stage::{StackStage, UnwoundStack};
use crate::code::CodeMap;
use crate::code::held_file::HeldFile;
use crate::code::interner::Interner;
use crate::kernel::Kernel;
use crate::perf::attach::InitialThread;
use crate::perf::record::{PerfRecord, PerfSample, Task};
use crate::perf::rings::ItemOrigin;
use crate::proc::Address;
use crate::proc::system_call::BlockedRegisters;
use crate::proc::tasks::read_thread_stat;
use crate::runtime::QuickMap;
use crate::unwind::{self, Arch, UserFrame};

/// A thread and its stack, as numbers in the recording's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InternedStack {
    pub thread: u32,
    pub node: u32,
    /// Whether the stack reaches the thread's root.
    pub is_whole: bool,
}

/// A sample that has been added to the recording.
pub struct RecordedSample {
    /// The sample's position among all samples of the measurement.
    pub number: u64,
    pub tid: Tid,
    pub time_ns: u64,
}

struct NamedThread {
    name: String,
    /// The name that the job's runtime has for the thread. The recording prefers it.
    script_name: Option<Arc<str>>,
    /// The thread's number in the recording, which it gets when something first refers to it.
    number: Option<u32>,
}

pub struct Stacks {
    kernel: &'static dyn Kernel,
    code: CodeMap,
    tables: Interner,
    threads: QuickMap<Tid, NamedThread>,
    pub stages: Vec<Box<dyn StackStage>>,
    /// The stack that is being unwound. It is kept to save an allocation for each sample.
    locations: Vec<u32>,
    user_frames: Vec<UserFrame>,
    sample_count: u64,
    last_sample_us: u64,
    /// The samples that have been recorded since the sources were last polled.
    pub new_samples: Vec<RecordedSample>,
}

impl Stacks {
    pub fn new(kernel: &'static dyn Kernel, processes: Vec<Pid>, initial_threads: &[InitialThread]) -> Self {
        let mut stacks = Self {
            kernel,
            code: CodeMap::new(kernel, processes.into_iter()),
            tables: Interner::default(),
            threads: QuickMap::default(),
            stages: Vec::new(),
            locations: Vec::new(),
            user_frames: Vec::new(),
            sample_count: 0,
            last_sample_us: 0,
            new_samples: Vec::new(),
        };
        // Initial threads have rows of counts, so they need names even if they are never sampled.
        for thread in initial_threads {
            stacks.set_name(thread.tid, thread.stat.name.clone());
            stacks.intern_thread(Task { pid: thread.pid, tid: thread.tid });
        }
        stacks
    }

    pub fn set_name(&mut self, tid: Tid, name: String) {
        self.threads.insert(tid, NamedThread { name, script_name: None, number: None });
    }

    /// Returns a thread's number in the recording, and adds an entry if it has none under its current name.
    pub fn intern_thread(&mut self, task: Task) -> u32 {
        self.intern_renamed_thread(task, None)
    }

    fn intern_renamed_thread(&mut self, Task { pid, tid }: Task, script_name: Option<Arc<str>>) -> u32 {
        let thread = self.threads.entry(tid).or_insert_with(|| NamedThread {
            name: read_thread_stat(self.kernel, pid, tid).map(|stat| stat.name).unwrap_or_default(),
            script_name: None,
            number: None,
        });
        if script_name.is_some() && script_name != thread.script_name {
            (thread.script_name, thread.number) = (script_name, None);
        }
        *thread.number.get_or_insert_with(|| {
            let name = thread.script_name.as_deref().unwrap_or(&thread.name).into();
            self.tables.add_thread(ThreadEntry { pid, tid, name })
        })
    }

    /// Unwinds a sample, runs the stages on its stack, and interns the result.
    pub fn intern_stack(&mut self, sample: &PerfSample<'_>, origin: &ItemOrigin) -> Option<InternedStack> {
        let is_whole = self.unwind_sample(sample, origin);
        self.intern_unwound(sample.task, origin, is_whole, &mut |_| {})
    }

    /// Unwinds a sample for [`Self::intern_unwound`]. Returns whether its stack is whole.
    pub fn unwind_sample(&mut self, sample: &PerfSample<'_>, origin: &ItemOrigin) -> bool {
        let Self { code, tables, locations, user_frames, .. } = self;
        locations.clear();
        user_frames.clear();
        for (depth, address) in sample.kernel_chain.iter().enumerate() {
            // A caller's entry is a return address, and its call is just before that.
            let address = Address(address.wrapping_sub(u64::from(depth > 0)));
            locations.push(code.kernel_location(address, tables));
        }
        let outcome = unwind::unwind(
            Arch::NATIVE,
            sample,
            &mut code.process_code(sample.task.pid, origin.time_ns, tables),
            user_frames,
        );
        if outcome == Err(CutCause::StackCopy)
            && let Some(first) = user_frames.first()
        {
            code.fault_in_stack(
                sample.task.pid,
                Address(first.stack_pointer.wrapping_add(sample.stack.len() as u64)),
            );
        }
        locations.extend(user_frames.iter().map(|frame| frame.location));
        // A kernel thread has no user side, so its kernel stack is the whole stack.
        outcome.is_ok()
            || (!locations.is_empty() && sample.registers.0.is_empty() && sample.user_chain.0.is_empty())
    }

    /// Unwinds a copy of a blocked thread's stack for [`Self::intern_unwound`].
    pub fn unwind_blocked(
        &mut self,
        pid: Pid,
        registers: &BlockedRegisters,
        stack: &[u8],
        time_ns: u64,
    ) -> Result<(), CutCause> {
        let Self { code, tables, locations, user_frames, .. } = self;
        locations.clear();
        user_frames.clear();
        let outcome = unwind::unwind_blocked(
            Arch::NATIVE,
            pid,
            registers,
            stack,
            &mut code.process_code(pid, time_ns, tables),
            user_frames,
        );
        locations.extend(user_frames.iter().map(|frame| frame.location));
        outcome
    }

    /// Runs the stages and then `amend` on the stack that was unwound last, and interns the result.
    pub fn intern_unwound(
        &mut self,
        task: Task,
        origin: &ItemOrigin,
        mut is_whole: bool,
        amend: &mut dyn FnMut(&mut UnwoundStack<'_>),
    ) -> Option<InternedStack> {
        let Self { code, tables, locations, user_frames, stages, .. } = self;
        let mut thread_name = None;
        let mut stack = UnwoundStack {
            task,
            origin,
            locations,
            user_frames,
            thread_name: &mut thread_name,
            is_whole: &mut is_whole,
            code,
            tables,
        };
        for stage in stages {
            stage.amend(&mut stack);
        }
        amend(&mut stack);
        if locations.is_empty() {
            locations.push(tables.intern_location(Location::Unknown));
        }
        let thread = self.intern_renamed_thread(task, thread_name);
        Some(InternedStack { thread, node: self.tables.intern_stack(&self.locations)?, is_whole })
    }

    /// Adds a sample to the recording `copies` times. `at_us` is its time since the start of the measurement.
    /// Returns the stack, if it was recorded.
    pub fn record_sample(
        &mut self,
        sample: &PerfSample<'_>,
        origin: &ItemOrigin,
        at_us: u64,
        copies: u32,
    ) -> Option<InternedStack> {
        if copies == 0 {
            return None;
        }
        let stack @ InternedStack { thread, node, is_whole: whole } = self.intern_stack(sample, origin)?;
        let at_us = at_us.max(self.last_sample_us);
        // If the period is varied, the number of copies has already made up for it.
        let weight = if sample.event_id.is_some() { 0 } else { sample.period };
        for _ in 0..copies {
            let after_us = at_us - std::mem::replace(&mut self.last_sample_us, at_us);
            self.tables.add_sample(frame::Sample { after_us, thread, cpu: origin.cpu, node, whole, weight });
            self.new_samples.push(RecordedSample {
                number: self.sample_count,
                tid: sample.task.tid,
                time_ns: origin.time_ns,
            });
            self.sample_count += 1;
        }
        Some(stack)
    }

    /// Follows the job's mappings and the names of its threads, from a tracker's record.
    pub(super) fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        self.code.apply_record(record, time_ns);
        match *record {
            PerfRecord::Comm { task, name, by_exec } => {
                let has_entry = self.threads.get(&task.tid).is_some_and(|thread| thread.number.is_some());
                self.set_name(task.tid, String::from_utf8_lossy(name).into());
                // The thread may never be sampled again, and must not keep its old program's name.
                if has_entry && by_exec {
                    self.intern_thread(task);
                }
            }
            PerfRecord::Fork { task, creator } => {
                if let Some(creator) = self.threads.get(&creator.tid) {
                    self.set_name(task.tid, creator.name.clone());
                } else {
                    self.threads.remove(&task.tid);
                }
            }
            PerfRecord::Exit(task) => {
                self.threads.remove(&task.tid);
            }
            _ => {}
        }
    }

    /// Marks a thread as an agent's, if the recording already lists it as one of the job's.
    pub(super) fn rename_as_agent(&mut self, task: Task) {
        if self.threads.remove(&task.tid).is_some_and(|thread| thread.number.is_some()) {
            self.tables.add_thread(ThreadEntry {
                pid: task.pid,
                tid: task.tid,
                name: ThreadEntry::AGENT.into(),
            });
        }
    }

    /// Forgets the job's mappings, which may be out of date because records are missing.
    pub(super) fn forget_mappings(&mut self) {
        self.code.invalidate_mappings();
    }

    pub(super) fn replace_mappings(&mut self, pid: Pid) {
        self.code.replace_mappings(pid);
    }

    pub fn add_missed_mappings(&mut self, pid: Pid) {
        self.code.add_missed_mappings(pid);
    }

    pub(super) fn forget_process(&mut self, pid: Pid) {
        self.code.forget_process(pid);
    }

    pub fn code(&self) -> &CodeMap {
        &self.code
    }

    /// Returns the name that the job's runtime has for a thread, if one of its stacks has told it.
    pub fn script_name(&self, tid: Tid) -> Option<&str> {
        self.threads.get(&tid)?.script_name.as_deref()
    }

    /// Whether a thread is known under this name.
    pub fn has_name(&self, tid: Tid, name: &str) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.name == name)
    }

    pub(super) fn end_pass(&mut self) {
        self.code.end_pass();
    }

    /// Returns the table entries and samples that have been added since the last call.
    pub fn take_profile(&mut self) -> Profile {
        self.tables.take()
    }

    /// Returns the names that earlier samples of generated code have got since the last call.
    pub fn take_jit_names(&mut self, is_last: bool) -> Option<JitNames> {
        Some(self.code.take_jit_names(is_last)).filter(|names| !names.is_empty())
    }

    /// Returns how soon the rings should be searched for new mappings, if they should.
    pub fn mapping_delay(&self) -> Option<Duration> {
        self.code.mapping_delay()
    }

    /// Starts empty tables, in which everything is numbered from 0 again.
    pub fn start_new_tables(&mut self) {
        self.code.forget_locations();
        self.tables = Interner::default();
        for thread in self.threads.values_mut() {
            thread.number = None;
        }
        for stage in &mut self.stages {
            stage.forget_locations();
        }
    }

    /// Returns the file of a sampled module, if it is still open.
    pub fn module_file(&self, module: &Module) -> Option<HeldFile> {
        self.code.module_file(module)
    }

    /// Returns the reasons why some code has no name.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.code.has_lost_mappings {
            caveats.push(
                "news of loaded code came faster than it could be read, so some samples have no names".into(),
            );
        }
        caveats.extend(self.code.caveats());
        caveats
    }
}
