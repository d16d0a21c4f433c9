//! Builds a window's profiles, by giving each location in its merged stacks its functions and its line.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexSet;
use perftap_common::recording::frame::{Location, Mark};
use perftap_common::recording::window_file::WindowFile;

use crate::analysis::model::{
    Amount, Function, LocationKind, NoSamples, Profile, Source, StackFrame, StackTables, SymbolizedLocation,
    ThreadStack, WindowSampling,
};
use crate::recording::merge::{MergedStacks, ModuleKey};
use crate::recording::symbols::{AddressInfo, WindowSymbols};

/// The placeholder for a function or a module that has no name.
const UNKNOWN: &str = "[unknown]";
/// The module of the functions that a perf map names.
const JIT_MODULE: &str = "[jit]";
const GUESSED: &str = "[guessed]";
const UNREAD_PYTHON: &str = "[python not read]";

/// The two profiles of a window, which share their tables.
pub struct Profiles {
    pub samples: Profile,
    pub waits: Profile,
}

pub fn build_profiles(stacks: MergedStacks, symbols: &WindowSymbols) -> Profiles {
    let modules: Vec<_> =
        stacks.modules.iter().map(|module| (file_name(module), symbols.modules.get(module))).collect();
    let mut functions: IndexSet<Function, foldhash::fast::RandomState> = IndexSet::default();
    let mut intern = |name: &str, module: &str, is_jit: bool| StackFrame {
        function: functions.insert_full(Function { name: name.into(), module: module.into(), is_jit }).0,
    };
    let single = |frame, kind| SymbolizedLocation { frames: vec![frame], line: None, kind };
    let symbolize = |location: &Location| match location {
        Location::Native { module, offset } => {
            let (module, module_symbols) = &modules[*module as usize];
            match module_symbols.and_then(|module_symbols| module_symbols.get(offset)) {
                Some(AddressInfo { functions: names, line, .. }) if !names.is_empty() => SymbolizedLocation {
                    frames: names.iter().map(|name| intern(name, module, false)).collect(),
                    line: line.clone(),
                    kind: LocationKind::MachineCode,
                },
                _ => single(intern(UNKNOWN, module, false), LocationKind::MachineCode),
            }
        }
        Location::Jit(name) if name.starts_with("py::") => {
            single(intern(name, JIT_MODULE, true), LocationKind::PythonTrampoline)
        }
        Location::Jit(name) => single(intern(name, JIT_MODULE, true), LocationKind::MachineCode),
        Location::Python(python) => {
            let name = format!("py::{}:{}", python.function, python.file);
            single(intern(&name, JIT_MODULE, true), LocationKind::PythonLine)
        }
        Location::Unknown | Location::Generated(_) => {
            single(intern(UNKNOWN, UNKNOWN, false), LocationKind::MachineCode)
        }
        Location::Mark(Mark::UnreadPython) => {
            single(intern(UNREAD_PYTHON, JIT_MODULE, true), LocationKind::UnreadPython)
        }
        Location::Mark(Mark::Guessed) => single(intern(GUESSED, GUESSED, false), LocationKind::Guess),
        Location::Mark(Mark::Cut(cause)) => {
            single(intern(UNKNOWN, UNKNOWN, false), LocationKind::Cut(*cause))
        }
    };
    let locations = stacks.locations.iter().map(symbolize).collect();
    let tables = Arc::new(StackTables {
        functions: functions.into_iter().collect(),
        locations,
        nodes: stacks.nodes,
        thread_names: stacks.thread_names,
    });
    let to_profile = |amounts: HashMap<ThreadStack, Amount>| {
        let mut stacks: Vec<_> = amounts.into_iter().collect();
        stacks.sort_unstable_by_key(|(stack, _)| *stack);
        Profile { tables: Arc::clone(&tables), stacks }
    };
    Profiles { samples: to_profile(stacks.sums.samples), waits: to_profile(stacks.sums.waits) }
}

fn file_name(module: &ModuleKey) -> String {
    let path = String::from_utf8_lossy(&module.path);
    Path::new(&*path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns the sampling of the agent that could sample least, since that limits what the window can claim.
pub fn weakest_sampling(files: &[&WindowFile]) -> Option<WindowSampling> {
    let samplings = files.iter().filter_map(|file| file.begin.sampling.as_ref());
    let weakest = samplings.min_by_key(|sampling| match sampling.source {
        Err(_) => 0,
        Ok(Source::PerfUserOnly) => 1,
        Ok(_) => 2,
    })?;
    Some(WindowSampling { event: weakest.event.clone(), rate: weakest.rate, source: weakest.source.clone() })
}

/// Returns why the agent that wrote the file took no samples, or `None` if it took some.
pub fn why_unsampled(file: &WindowFile) -> Option<NoSamples> {
    NoSamples::of_source(file.begin.sampling.as_ref().map(|sampling| &sampling.source))
}
