//! A window's symbolized stacks, and the samples in each.
//!
//! A stack is given by its innermost node in the call tree. Each node has a location, which is one
//! instruction, and a location has one stack frame for its function and one for each that is inlined there.
//! Some locations are marks, which say how the stack was unwound and are no code.

use std::iter;
use std::sync::Arc;

use perftap_common::recording::frame::{CutCause, FileOffset};

use super::function::{Function, ModuleFile};
use crate::recording::filter::FrameChoice;
use crate::recording::merge::{Amount, CallTreeNode, ThreadStack};
use crate::recording::symbols::SourceLine;
use crate::support::sum::saturating_sum;
use crate::support::units;

/// The distinct stacks of a window, with the samples or the waits in each.
#[derive(Default)]
pub struct Profile<A = Amount> {
    /// A window's profiles share these.
    pub tables: Arc<StackTables>,
    pub stacks: Vec<(ThreadStack, A)>,
}

/// The tables that the indices in a window's stacks refer to.
#[derive(Default)]
pub struct StackTables {
    /// The frames that the stacks have. The other tables may have entries that no stack uses.
    pub frame_choice: FrameChoice,
    pub modules: Vec<ModuleFile>,
    pub functions: Vec<Function>,
    /// A node's `location` is an index into this.
    pub locations: Vec<SymbolizedLocation>,
    /// A caller comes before what it calls.
    pub nodes: Vec<CallTreeNode>,
    pub thread_names: Vec<String>,
}

/// One instruction or one line of Python, with its functions and its source line.
#[derive(Clone)]
pub struct SymbolizedLocation {
    /// These are innermost first, and there is at least one. All but the last are inlined.
    pub frames: Vec<StackFrame>,
    pub line: Option<SourceLine>,
    /// The lines of the frames after the first, as far as they are known.
    pub caller_lines: Vec<Option<SourceLine>>,
    pub kind: LocationKind,
    /// This is `None` for code that is in no module.
    pub address: Option<ModuleOffset>,
    /// Whether it is machine code whose function has only a placeholder for a name.
    pub is_unnamed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleOffset {
    /// An index into the window's modules.
    pub module: u32,
    pub offset: FileOffset,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LocationKind {
    /// An instruction in a module or in generated code.
    MachineCode,
    /// A line of Python, which the agent has read from the interpreter.
    PythonLine,
    /// The code that `python -X perf` generates for a function. It tells the function, but no line.
    PythonTrampoline,
    /// A mark in place of the Python frames that could not be read.
    UnreadPython,
    /// A mark that says that the frames outward of it were found by a scan. It is drawn as a frame.
    Guess,
    /// A mark at the end of the native frames of a stack that is not whole. It is never shown.
    Cut(CutCause),
}

impl SymbolizedLocation {
    /// Returns a location that has this one function, and nothing else.
    pub fn of_function(function: usize, kind: LocationKind) -> Self {
        Self {
            frames: vec![StackFrame { function }],
            line: None,
            caller_lines: Vec::new(),
            kind,
            address: None,
            is_unnamed: false,
        }
    }

    /// Returns whether the location is a frame of Python, or stands for some.
    pub fn is_python(&self) -> bool {
        matches!(
            self.kind,
            LocationKind::PythonLine | LocationKind::PythonTrampoline | LocationKind::UnreadPython
        )
    }

    /// Returns whether the location only says how the stack was unwound, and so counts as no function.
    pub fn is_unwind_mark(&self) -> bool {
        matches!(self.kind, LocationKind::Guess | LocationKind::Cut(_))
    }

    /// Returns the line of the frame that has `depth` inlined ones inward of it.
    pub fn line_at(&self, depth: usize) -> Option<&SourceLine> {
        match depth.checked_sub(1) {
            None => self.line.as_ref(),
            Some(caller) => self.caller_lines.get(caller)?.as_ref(),
        }
    }

    /// Returns the frames that an export or a flame graph draws for the location.
    pub fn drawn_frames(&self) -> &[StackFrame] {
        if matches!(self.kind, LocationKind::Cut(_)) { &[] } else { &self.frames }
    }
}

/// One function on a stack, which may be inlined.
#[derive(Clone, Copy, Debug)]
pub struct StackFrame {
    /// An index into the window's functions.
    pub function: usize,
}

impl Profile {
    pub fn samples(&self) -> u64 {
        saturating_sum(self.stacks.iter().map(|(_, amount)| amount.samples))
    }

    /// Returns the number of samples whose stack reaches its thread's root.
    pub fn whole_samples(&self) -> u64 {
        let whole = self.stacks.iter().filter(|(stack, _)| stack.is_whole);
        saturating_sum(whole.map(|(_, amount)| amount.samples))
    }

    /// Returns the number of samples that have guessed frames.
    pub fn guessed_samples(&self) -> u64 {
        self.samples_marked(LocationKind::Guess, |_| true)
    }

    /// Returns the number of samples of which no Python frame is known, although the thread ran Python.
    pub fn unread_python_samples(&self) -> u64 {
        self.samples_marked(LocationKind::UnreadPython, |node| !self.tables.has_trampolines(node))
    }

    /// Returns the number of samples whose stack has this mark and meets the condition.
    fn samples_marked(&self, mark: LocationKind, condition: impl Fn(u32) -> bool) -> u64 {
        if !self.tables.locations.iter().any(|location| location.kind == mark) {
            return 0;
        }
        let marked = self.stacks.iter().filter(|(stack, _)| {
            self.tables.locations_of(stack.node).any(|location| location.kind == mark)
                && condition(stack.node)
        });
        saturating_sum(marked.map(|(_, amount)| amount.samples))
    }

    pub fn weight(&self) -> u64 {
        saturating_sum(self.stacks.iter().map(|(_, amount)| amount.weight))
    }

    /// Returns the weight of the stacks whose innermost function has this name.
    pub fn weight_in(&self, name: &str) -> u64 {
        let named =
            self.stacks.iter().filter(|(stack, _)| self.tables.innermost_function(stack.node).name == name);
        saturating_sum(named.map(|(_, amount)| amount.weight))
    }

    /// Returns a function that formats a weight as a share of the profile, with the digits that the number
    /// of samples justifies.
    pub fn share_formatter(&self) -> impl Fn(u64) -> String + use<> {
        let (total_weight, samples) = (self.weight(), self.samples());
        move |weight| units::share(weight, total_weight, samples)
    }
}

impl StackTables {
    /// Returns the indices of a stack's locations, innermost first.
    pub fn location_indices(&self, node: u32) -> impl Iterator<Item = u32> {
        // The index of the root is out of range, which ends the walk.
        let nodes =
            iter::successors(self.nodes.get(node as usize), |node| self.nodes.get(node.caller as usize));
        nodes.map(|node| node.location)
    }

    /// Returns a stack's locations, innermost first, with its marks.
    pub fn locations_of(&self, node: u32) -> impl Iterator<Item = &SymbolizedLocation> {
        self.location_indices(node).map(|location| &self.locations[location as usize])
    }

    /// Returns the frames of the functions on a stack, innermost first.
    pub fn frames(&self, node: u32) -> impl Iterator<Item = &StackFrame> {
        self.code_locations(node).flat_map(|location| &location.frames)
    }

    /// Returns a stack's [frames](Self::frames), with one more where the guessed ones begin.
    pub fn drawn_frames(&self, node: u32) -> impl Iterator<Item = &StackFrame> {
        self.locations_of(node).flat_map(SymbolizedLocation::drawn_frames)
    }

    /// Returns those of a stack's locations that [are code](Self::is_code).
    pub fn code_locations(&self, node: u32) -> impl Iterator<Item = &SymbolizedLocation> {
        self.locations_of(node).filter(move |location| self.is_code(location, node))
    }

    /// Returns whether a location on a stack counts as a function. A mark of unwinding does not, and neither does a
    /// mark for unread Python frames that the stack's trampolines make needless.
    pub fn is_code(&self, location: &SymbolizedLocation, node: u32) -> bool {
        let is_needless = location.kind == LocationKind::UnreadPython && self.has_trampolines(node);
        !location.is_unwind_mark() && !is_needless
    }

    /// Returns whether the native frames of a stack tell its Python functions, whether or not those were read.
    pub fn has_trampolines(&self, node: u32) -> bool {
        self.locations_of(node).any(|location| location.kind == LocationKind::PythonTrampoline)
    }

    /// Returns a stack's innermost location.
    pub fn innermost(&self, node: u32) -> &SymbolizedLocation {
        &self.locations[self.nodes[node as usize].location as usize]
    }

    /// Returns a stack's innermost function, which may be an inlined one.
    pub fn innermost_function(&self, node: u32) -> &Function {
        &self.functions[self.innermost(node).frames[0].function]
    }

    /// Returns for each function whether it has machine code of its own, and so is not only inlined.
    pub fn has_own_code(&self) -> Vec<bool> {
        let mut has_own_code = vec![false; self.functions.len()];
        for location in 0..self.locations.len() as u32 {
            has_own_code[self.own_function(location)] = true;
        }
        has_own_code
    }

    /// Returns whether some function is Python's, or stands for those that were not read.
    pub fn tells_of_python(&self) -> bool {
        self.functions.iter().any(Function::is_of_python)
    }

    pub fn runs_cpython(&self) -> bool {
        self.functions.iter().any(|function| function.name == "_PyEval_EvalFrameDefault")
    }

    /// Returns the index of the function whose machine code the location is in, which is never an inlined one.
    pub fn own_function(&self, location: u32) -> usize {
        self.locations[location as usize].frames.last().map_or(0, |frame| frame.function)
    }
}
