//! Builds a window's profiles, by giving each location in its merged stacks its functions and its line.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use perftap_common::recording::frame::{Location, Mark};
use perftap_common::recording::window_file::WindowFile;

use crate::analysis::model::{
    Amount, FrameChoice, Function, FunctionKind, LocationKind, ModuleFile, ModuleOffset, NoSamples, Profile,
    PythonFunction, Rate, Source, StackFrame, StackTables, SymbolizedLocation, ThreadStack, WindowSampling,
};
use crate::recording::merge::{IndexSet, MergedStacks, ModuleKey, PYTHON_PREFIX};
use crate::recording::rates::SampleRates;
use crate::recording::symbols::{self, AddressInfo, ModuleSymbols, SourceLine, WindowSymbols};

/// The placeholder for a function or a module that has no name.
pub const UNKNOWN: &str = "[unknown]";
/// The module of the functions that a perf map names.
const JIT_MODULE: &str = "[jit]";
/// The module of Python's functions, in a window in which the agent has read the interpreter's frames.
const PYTHON_MODULE: &str = "[python]";
const GPU_MODULE: &str = "[gpu]";
const GUESSED: &str = "[guessed]";
const UNREAD_PYTHON: &str = "[python not read]";

/// The profiles of a window, which share their tables.
pub struct Profiles {
    pub samples: Profile,
    pub waits: Profile,
    pub wall: Profile,
}

pub fn build_profiles(stacks: MergedStacks, symbols: &WindowSymbols) -> Profiles {
    let mut symbolizer = Symbolizer::new(&stacks, symbols);
    let locations = stacks.locations.iter().map(|location| symbolizer.symbolize(location)).collect();
    let Symbolizer { modules, functions, .. } = symbolizer;
    let tables = Arc::new(StackTables {
        frame_choice: FrameChoice::All,
        modules,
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
    Profiles {
        samples: to_profile(stacks.sums.samples),
        waits: to_profile(stacks.sums.waits),
        wall: to_profile(stacks.sums.wall),
    }
}

/// Builds the table of functions, location by location.
struct Symbolizer<'a> {
    modules: Vec<ModuleFile>,
    /// There is an entry for each of `modules`.
    module_symbols: Vec<Option<&'a ModuleSymbols>>,
    /// The first lines of the Python functions that were read, by their name and their file.
    first_lines: HashMap<(&'a str, &'a str), BTreeSet<u32>>,
    functions: IndexSet<Function>,
}

impl<'a> Symbolizer<'a> {
    fn new(stacks: &'a MergedStacks, symbols: &'a WindowSymbols) -> Self {
        let mut first_lines: HashMap<_, BTreeSet<u32>> = HashMap::default();
        for location in &stacks.locations {
            if let Location::Python(python) = location {
                first_lines.entry((&*python.function, &*python.file)).or_default().insert(python.first_line);
            }
        }
        Self {
            modules: stacks.modules.iter().map(|module| describe_module(module, symbols)).collect(),
            module_symbols: stacks.modules.iter().map(|module| symbols.modules.get(module)).collect(),
            first_lines,
            functions: IndexSet::default(),
        }
    }

    fn symbolize(&mut self, location: &Location) -> SymbolizedLocation {
        let function_in =
            |name: &str, module: &str, kind| Function { name: name.into(), module: module.into(), kind };
        let (function, kind) = match location {
            Location::Native { module, offset } => {
                return self.symbolize_native(ModuleOffset { module: *module, offset: *offset });
            }
            Location::Jit(symbol) => {
                match symbol.strip_prefix(PYTHON_PREFIX).and_then(|rest| rest.split_once(':')) {
                    Some((name, file)) => {
                        (self.python_function(name, file, None), LocationKind::PythonTrampoline)
                    }
                    None => (function_in(symbol, JIT_MODULE, FunctionKind::Jit), LocationKind::MachineCode),
                }
            }
            Location::Python(python) => (
                self.python_function(&python.function, &python.file, Some(python.first_line)),
                LocationKind::PythonLine,
            ),
            Location::Unknown | Location::Generated(_) => {
                (Function::placeholder(UNKNOWN), LocationKind::MachineCode)
            }
            Location::Mark(Mark::UnreadPython) => (
                function_in(UNREAD_PYTHON, PYTHON_MODULE, FunctionKind::UnreadPython),
                LocationKind::UnreadPython,
            ),
            Location::Mark(Mark::WaitingForGil) => {
                (Function::placeholder(Function::WAITING_FOR_GIL), LocationKind::MachineCode)
            }
            Location::Mark(Mark::WaitingForCpu) => {
                (Function::placeholder(Function::WAITING_FOR_CPU), LocationKind::MachineCode)
            }
            Location::Mark(Mark::BlockedWithoutStack) => {
                (Function::placeholder(Function::NO_STACK), LocationKind::MachineCode)
            }
            Location::Mark(Mark::NotSampled) => {
                (Function::placeholder(Function::NOT_SAMPLED), LocationKind::MachineCode)
            }
            Location::GpuWork(name) => {
                (function_in(name, GPU_MODULE, FunctionKind::GpuWork), LocationKind::MachineCode)
            }
            Location::Mark(Mark::Guessed) => (Function::placeholder(GUESSED), LocationKind::Guess),
            Location::Mark(Mark::Cut(cause)) => (Function::placeholder(UNKNOWN), LocationKind::Cut(*cause)),
        };
        let line = match location {
            Location::Python(python) => Some(SourceLine { file: python.file.clone(), number: python.line }),
            _ => None,
        };
        let is_unnamed = matches!(location, Location::Unknown | Location::Generated(_));
        let (index, _) = self.functions.insert_full(function);
        SymbolizedLocation { line, is_unnamed, ..SymbolizedLocation::of_function(index, kind) }
    }

    fn symbolize_native(&mut self, address: ModuleOffset) -> SymbolizedLocation {
        let module = &self.modules[address.module as usize].name;
        let mut intern = |name: &str| {
            let function = Function { name: name.into(), module: module.clone(), kind: FunctionKind::Native };
            StackFrame { function: self.functions.insert_full(function).0 }
        };
        let info =
            self.module_symbols[address.module as usize].and_then(|symbols| symbols.get(&address.offset));
        let info = info.filter(|info| !info.functions.is_empty());
        SymbolizedLocation {
            frames: match info {
                Some(info) => info.functions.iter().map(|name| intern(name)).collect(),
                None => vec![intern(UNKNOWN)],
            },
            line: info.and_then(|info| info.line.clone()),
            caller_lines: info.map(|info| info.caller_lines.clone()).unwrap_or_default(),
            kind: LocationKind::MachineCode,
            address: Some(address),
            is_unnamed: !info.is_some_and(AddressInfo::is_named),
        }
    }

    /// A trampoline gives no first line. It is the function that was read under its name and file, unless
    /// there are several. Each of those then has its first line in its symbol, which keeps them apart.
    fn python_function(&self, name: &str, file: &str, first_line: Option<u32>) -> Function {
        let namesakes = self.first_lines.get(&(name, file));
        let only_first_line =
            namesakes.filter(|lines| lines.len() == 1).and_then(|lines| lines.first().copied());
        let symbol = match (first_line, only_first_line) {
            (Some(line), None) => format!("{PYTHON_PREFIX}{name}:{file}:{line}"),
            _ => format!("{PYTHON_PREFIX}{name}:{file}"),
        };
        let python = PythonFunction {
            name: name.into(),
            file: file.into(),
            first_line: first_line.or(only_first_line),
        };
        Function {
            name: symbol,
            module: if self.first_lines.is_empty() { JIT_MODULE } else { PYTHON_MODULE }.into(),
            kind: FunctionKind::Python(Box::new(python)),
        }
    }
}

fn describe_module(module: &ModuleKey, symbols: &WindowSymbols) -> ModuleFile {
    let path = String::from_utf8_lossy(&module.path).into_owned();
    ModuleFile {
        name: Path::new(&path).file_name().unwrap_or_default().to_string_lossy().into_owned(),
        path,
        build_id: symbols::build_id(module),
        key: module.clone(),
        why_unnamed: symbols.why_unnamed(module),
    }
}

/// Returns the sampling of the agent that could sample least, since that limits what the window can claim.
pub fn weakest_sampling(files: &[&WindowFile], rates: &SampleRates) -> Option<WindowSampling> {
    let samplings = files.iter().filter_map(|file| file.begin.sampling.as_ref());
    let weakest = samplings.min_by_key(|sampling| match sampling.source {
        Err(_) => 0,
        Ok(Source::PerfUserOnly) => 1,
        Ok(_) => 2,
    })?;
    Some(WindowSampling {
        event: weakest.event.clone(),
        rate: rates.hertz.last().map_or(weakest.rate, |hertz| Rate::Hertz(*hertz)),
        mixed_hertz: if rates.hertz.len() > 1 { rates.hertz.iter().copied().collect() } else { Vec::new() },
        source: weakest.source.clone(),
    })
}

/// Returns why the agent that wrote the file took no samples, or `None` if it took some.
pub fn why_unsampled(file: &WindowFile) -> Option<NoSamples> {
    NoSamples::of_source(file.begin.sampling.as_ref().map(|sampling| &sampling.source))
}
