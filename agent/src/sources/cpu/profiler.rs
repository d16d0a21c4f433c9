//! Turns the kernel's samples into the recording's: unwound, interned, and free of the job's data.

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{self, Location, Profile, Thread};

use super::Sampled;
use super::off_cpu::Site;
use crate::code::interner::Interner;
use crate::code::{Address, Atlas};
use crate::kernel::Kernel;
use crate::perf::attach::Founder;
use crate::perf::record::{Record, Sample, Task};
use crate::perf::streams::Origin;
use crate::proc::tree::read_thread_stat;
use crate::runtime::QuickMap;
use crate::unwind;

struct Known {
    name: String,
    /// Its number in the recording, which it gets with its first sample.
    number: Option<u32>,
}

pub struct Profiler {
    kernel: &'static dyn Kernel,
    atlas: Atlas,
    interner: Interner,
    threads: QuickMap<Tid, Known>,
    last_sample_us: u64,
    stack: Vec<u32>,
    samples: u64,
    pub sampled: Vec<Sampled>,
}

impl Profiler {
    pub fn new(kernel: &'static dyn Kernel, processes: Vec<Pid>, founders: &[Founder]) -> Self {
        let mut profiler = Self {
            kernel,
            atlas: Atlas::new(kernel, processes.into_iter()),
            interner: Interner::default(),
            threads: QuickMap::default(),
            last_sample_us: 0,
            stack: Vec::new(),
            samples: 0,
            sampled: Vec::new(),
        };
        // Founders have counters, so they need names even if they are never sampled.
        for founder in founders {
            let task = Task { pid: founder.pid, tid: founder.tid };
            profiler.name(task, founder.stat.name.clone());
            profiler.thread_number(task);
        }
        profiler
    }

    fn name(&mut self, task: Task, name: String) {
        self.threads.insert(task.tid, Known { name, number: None });
    }

    pub fn thread_number(&mut self, Task { pid, tid }: Task) -> u32 {
        let known = self.threads.entry(tid).or_insert_with(|| Known {
            name: read_thread_stat(self.kernel, pid, tid).map(|stat| stat.name).unwrap_or_default(),
            number: None,
        });
        *known
            .number
            .get_or_insert_with(|| self.interner.thread(Thread { pid, tid, name: known.name.clone() }))
    }

    /// If the recording has an entry for an agent's thread, adds one that says whose it is.
    pub fn rename_as_agent(&mut self, task: Task) {
        if self.threads.remove(&task.tid).is_some_and(|known| known.number.is_some()) {
            self.interner.thread(Thread { pid: task.pid, tid: task.tid, name: Thread::AGENT.into() });
        }
    }

    /// Follows what the job does to its threads and its code.
    pub fn note(&mut self, record: &Record<'_>, time_ns: u64) {
        self.atlas.note(record, time_ns);
        match *record {
            Record::Named { task, name, by_exec } => {
                let has_row = self.threads.get(&task.tid).is_some_and(|known| known.number.is_some());
                self.name(task, String::from_utf8_lossy(name).into());
                // It may never be sampled again, and must not go by its old program's name.
                if has_row && by_exec {
                    self.thread_number(task);
                }
            }
            Record::Born { task, creator } => match self.threads.get(&creator.tid) {
                Some(creator) => self.name(task, creator.name.clone()),
                None => drop(self.threads.remove(&task.tid)),
            },
            Record::Died(task) => drop(self.threads.remove(&task.tid)),
            _ => {}
        }
    }

    /// Records are missing, so what we know of the job's code may be out of date.
    pub fn forget_code(&mut self) {
        self.atlas.forget();
    }

    pub fn code(&self) -> &Atlas {
        &self.atlas
    }

    pub fn has_forgotten_code(&self) -> bool {
        self.atlas.has_forgotten
    }

    pub fn end_pass(&mut self) {
        self.atlas.end_pass();
    }

    /// Numbers everything from 0 again, for tables that begin empty.
    pub fn begin_new_tables(&mut self) {
        (self.atlas, self.interner) = (self.atlas.anew(), Interner::default());
        self.threads.values_mut().for_each(|known| known.number = None);
    }

    pub fn site(&mut self, sample: &Sample<'_>, origin: &Origin) -> Option<Site> {
        self.stack.clear();
        for (depth, address) in sample.kernel_chain.iter().enumerate() {
            let call = Address(address.wrapping_sub(u64::from(depth > 0)));
            self.stack.push(self.atlas.kernel_location(call, &mut self.interner));
        }
        let (pid, time_ns) = (sample.task.pid, origin.time_ns);
        let whole =
            unwind::unwind(sample, &mut self.atlas.of(pid, time_ns, &mut self.interner), &mut self.stack);
        // A kernel thread has no user side, so its kernel frames are all that there is.
        let whole = whole
            || (!self.stack.is_empty() && sample.registers.0.is_empty() && sample.user_chain.0.is_empty());
        if self.stack.is_empty() {
            self.stack.push(self.interner.location(Location::Unknown));
        }
        Some((self.thread_number(sample.task), self.interner.stack(&self.stack)?, whole))
    }

    /// Records the sample `copies` times.
    pub fn sample(&mut self, sample: &Sample<'_>, origin: &Origin, start_ns: u64, copies: u32) {
        if copies == 0 {
            return;
        }
        let Some((thread, node, whole)) = self.site(sample, origin) else { return };
        let at_us = ((origin.time_ns - start_ns) / 1000).max(self.last_sample_us);
        // Where the period varies, the number of copies has made up for it.
        let weight = if sample.event.is_some() { 0 } else { sample.period };
        for _ in 0..copies {
            let after_us = at_us - std::mem::replace(&mut self.last_sample_us, at_us);
            self.sampled.push(Sampled {
                number: self.samples,
                tid: sample.task.tid,
                time_ns: origin.time_ns,
            });
            self.samples += 1;
            self.interner.sample(frame::Sample { after_us, thread, cpu: origin.cpu, node, whole, weight });
        }
    }

    pub fn take(&mut self) -> Profile {
        self.interner.take()
    }
}
