//! Knows which of the job's processes run CPython, and whether their frames can be read.

use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use perftap_common::process::Pid;
use perftap_common::python::is_interpreter_name;

use super::cpython::{Binary, Interpreter, UnknownVersion};
use crate::code::CodeMap;
use crate::code::address_space::{Backing, MappedFile, Mapping};
use crate::code::module_files::{MappedContents, open_inode, open_mapped};
use crate::kernel::{Kernel, explain};
use crate::perf::record::PerfRecord;
use crate::runtime::QuickMap;
use crate::sources::source::Event;
use crate::unwind::image::{Image, ImageSource};

/// What is known of files is forgotten when there are this many.
const MAX_FILES: usize = 64;
const MAX_CAVEATS: usize = 8;

/// The part of [`Interpreters`] that the readers use too.
#[derive(Default)]
pub struct InterpreterRegistry {
    /// An entry is `None` if its process has no interpreter that can be read.
    by_process: QuickMap<Pid, Option<Arc<Interpreter>>>,
    latest: Option<Arc<Interpreter>>,
}

impl InterpreterRegistry {
    pub fn knows(&self, pid: Pid) -> bool {
        self.by_process.contains_key(&pid)
    }

    /// Returns a process's interpreter. A process that is not known yet is taken for a fork of the latest one,
    /// so the caller must check the result later.
    pub fn presumed_for(&self, pid: Pid) -> Option<Arc<Interpreter>> {
        self.by_process.get(&pid).unwrap_or(&self.latest).clone()
    }
}

/// Returns the process whose interpreter may have come or gone with `event`.
pub fn changed_process(event: &Event<'_>) -> Option<Pid> {
    match *event {
        Event::Record { record, .. } => match *record {
            PerfRecord::Mmap { pid, path, .. } if is_interpreter_name(path) => Some(pid),
            PerfRecord::Comm { task, by_exec: true, .. } => Some(task.pid),
            PerfRecord::Fork { task, .. } | PerfRecord::Exit(task) if task.tid == task.pid.main_thread() => {
                Some(task.pid)
            }
            _ => None,
        },
        Event::Late { thread, .. } => Some(thread.task.pid),
        _ => None,
    }
}

struct KnownFile {
    file: Arc<MappedFile>,
    binary: Option<Result<Binary, UnknownVersion>>,
}

pub struct Interpreters {
    kernel: &'static dyn Kernel,
    /// Whether the system calls for reading frames are safe under the agent's seccomp filters.
    pub may_read: bool,
    pub registry: Arc<Mutex<InterpreterRegistry>>,
    files: Vec<KnownFile>,
    /// The reasons why some interpreters cannot be read.
    pub caveats: Vec<String>,
}

impl Interpreters {
    pub fn new(kernel: &'static dyn Kernel, may_read: bool) -> Self {
        Self { kernel, may_read, registry: Arc::default(), files: Vec::new(), caveats: Vec::new() }
    }

    /// Returns the interpreter of a process, if it has one that can be read.
    pub fn of(&mut self, pid: Pid, code: &CodeMap) -> Option<Arc<Interpreter>> {
        if let Some(known) = self.registry.lock().by_process.get(&pid) {
            return known.clone();
        }
        // A process in the middle of `exec` has no code yet, and is looked at again.
        code.mappings_of(pid).next()?;
        let found = self.find(pid, code).filter(|interpreter| self.can_read(pid, interpreter)).map(Arc::new);
        let mut registry = self.registry.lock();
        registry.by_process.insert(pid, found.clone());
        if found.is_some() {
            registry.latest.clone_from(&found);
        }
        found
    }

    /// Forgets a process that has ended, or may have loaded other code.
    pub fn forget(&mut self, pid: Pid) {
        self.registry.lock().by_process.remove(&pid);
    }

    pub fn add_caveat(&mut self, caveat: String) {
        if self.caveats.len() < MAX_CAVEATS && !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }

    /// Looks in the files that are named like an interpreter, and in the program, which may embed one.
    fn find(&mut self, pid: Pid, code: &CodeMap) -> Option<Interpreter> {
        for (index, mapping) in code.mappings_of(pid).enumerate() {
            let Backing::File(file) = &mapping.backing else { continue };
            let is_likely = is_interpreter_name(&file.path);
            if !is_likely && index > 0 {
                continue;
            }
            match self.binary_in(pid, mapping, file, is_likely) {
                Some(Ok(binary)) => return binary.loaded_at(mapping),
                Some(Err(unknown)) => {
                    let caveat = unknown.to_string();
                    self.add_caveat(caveat);
                }
                None => {}
            }
        }
        None
    }

    fn binary_in(
        &mut self,
        pid: Pid,
        mapping: &Mapping,
        file: &Arc<MappedFile>,
        is_likely: bool,
    ) -> Option<&Result<Binary, UnknownVersion>> {
        let position = self.files.iter().position(|known| known.file.is_same(file));
        if let Some(position) = position {
            return self.files[position].binary.as_ref();
        }
        let name = String::from_utf8_lossy(&file.path);
        let binary = if is_likely {
            let MappedContents::Elf(module, _) = open_mapped(self.kernel, pid, mapping, file) else {
                return None;
            };
            Binary::recognise(&module.image, &name, true)
        } else {
            let (program, _) = open_inode(format!("/proc/{pid}/exe").into(), file.number.inode)?;
            Binary::recognise(&Image::open(ImageSource::File(Arc::new(program)))?, &name, false)
        };
        if self.files.len() == MAX_FILES {
            self.files.clear();
        }
        self.files.push(KnownFile { file: Arc::clone(file), binary });
        self.files.last()?.binary.as_ref()
    }

    /// Tries to read a process's memory, and notes the reason if the kernel refuses.
    fn can_read(&mut self, pid: Pid, interpreter: &Interpreter) -> bool {
        if !self.may_read {
            self.add_caveat(explain::READERS_UNDER_SECCOMP.into());
            return false;
        }
        if !matches!(
            self.kernel.read_memory(pid, &[interpreter.runtime], &mut [0]),
            Err(Errno::EPERM | Errno::ENOSYS)
        ) {
            return true;
        }
        let reason = explain::memory_refusal(self.kernel, pid);
        self.add_caveat(format!("the functions of a Python process are not named, since {reason}"));
        false
    }
}
