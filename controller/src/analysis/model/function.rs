//! The functions on a window's stacks, and the modules that hold them.

use perftap_common::recording::frame::Module;

use crate::recording::merge::{ModuleKey, PYTHON_PREFIX};
use crate::recording::symbols::Unnamed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// The name on stacks. For a Python function it is `py::NAME:FILE`, as it is in perf.
    pub name: String,
    /// The name of the module's file, without its directory.
    pub module: String,
    pub kind: FunctionKind,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum FunctionKind {
    #[default]
    Native,
    /// Generated code that a perf map or a jitdump has named, other than Python's trampolines.
    Jit,
    Python(Box<PythonFunction>),
    /// The placeholder for the Python frames that could not be read.
    UnreadPython,
    /// An operator of PyTorch under its public name, which only a stack of script frames has.
    Operator,
    /// A kernel or a kind of copy, on top of the stack that has launched it.
    GpuWork,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PythonFunction {
    /// The qualified name, or before Python 3.11 the bare one.
    pub name: String,
    pub file: String,
    /// This is `None` if only a trampoline has told of the function.
    pub first_line: Option<u32>,
}

/// An executable or a shared library of the job, or the kernel.
#[derive(Clone)]
pub struct ModuleFile {
    /// The path without its directory.
    pub name: String,
    pub path: String,
    /// The build id in hex.
    pub build_id: Option<String>,
    /// What its file is found and recognised by.
    pub key: ModuleKey,
    /// Why its code lacks names, if some does.
    pub why_unnamed: Unnamed,
}

impl Function {
    /// The names of the placeholders for time in which a thread was off the CPU.
    pub const WAITING_FOR_GIL: &str = "[waiting for the GIL]";
    pub const WAITING_FOR_CPU: &str = "[waiting for a CPU]";
    pub const NO_STACK: &str = "[blocked, no stack]";
    /// The placeholder for GPU time, or for a GPU's idle time, that no sample has fallen in.
    pub const NOT_SAMPLED: &str = "[not sampled]";

    /// Whether this is a placeholder for a kind of wait.
    pub fn is_wait(&self) -> bool {
        [Self::WAITING_FOR_GIL, Self::WAITING_FOR_CPU, Self::NO_STACK].contains(&self.name.as_str())
    }

    /// Returns a function that stands for no particular code, and is its own module.
    pub fn placeholder(name: &str) -> Self {
        Self { name: name.into(), module: name.into(), kind: FunctionKind::Native }
    }

    pub fn is_in_kernel(&self) -> bool {
        self.module == Module::KERNEL
    }

    pub fn python(&self) -> Option<&PythonFunction> {
        match &self.kind {
            FunctionKind::Python(python) => Some(python),
            _ => None,
        }
    }

    /// Whether this is a function of Python, or stands for those that were not read.
    pub fn is_of_python(&self) -> bool {
        matches!(self.kind, FunctionKind::Python(_) | FunctionKind::UnreadPython)
    }

    /// Returns the name that a programmer would use, which for a Python function leaves out its file.
    pub fn plain_name(&self) -> &str {
        self.python().map_or(&self.name, |python| &python.name)
    }

    /// Returns whether `name` is the name on stacks, or the qualified or the bare name of a Python function.
    pub fn is_called(&self, name: &str) -> bool {
        let is_python_name = |python: &PythonFunction| {
            // A name on stacks ends in a line only in a window that has sampled a namesake.
            let without_line = name.strip_prefix(PYTHON_PREFIX).and_then(|rest| rest.split_once(':'));
            without_line == Some((&python.name, &python.file))
                || python
                    .name
                    .strip_suffix(name)
                    .is_some_and(|scope| scope.is_empty() || scope.ends_with('.'))
        };
        self.name == name || self.python().is_some_and(is_python_name)
    }

    /// Returns the name and the module by which the function is matched with one of another build.
    ///
    /// The module is usually empty, since it may be called differently there. Only a placeholder such as
    /// `[unknown]` keeps its module.
    pub fn identity(&self) -> (&str, &str) {
        let is_placeholder = self.name.starts_with('[') && self.name != self.module;
        (&self.name, if is_placeholder { &self.module } else { "" })
    }
}
