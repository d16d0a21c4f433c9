//! Sums a profile by script function: one of Python, or of JavaScript or another runtime that writes a perf map.
//!
//! A script's time is mostly in native code, such as the interpreter's, so a sample counts for the innermost
//! script function on its stack. Every report takes its numbers for script functions from here.

use std::cmp::Reverse;
use std::iter;

use foldhash::HashMap;

use super::model::{Amount, FrameChoice, Function, FunctionKind, Profile, StackTables};
use super::stack_sums::{SelfAndTotal, StackAmount, StackSums};
use crate::recording::merge::IndexSet;
use crate::support::sum::add_to;

/// V8 gives these tags to its own machine code, which works for the function that called it.
const V8_RUNTIME_TAGS: [&str; 4] = ["Builtin", "BytecodeHandler", "Handler", "Stub"];

/// V8 gives these tags to compiled JavaScript.
const V8_FUNCTION_TAGS: [&str; 6] =
    ["JS", "LazyCompile", "Function", "InterpretedFunction", "Script", "Eval"];
/// After the tag, these marks say which of V8's compilers made the code.
const V8_TIER_MARKS: [char; 5] = ['~', '^', '+', '*', '\''];

/// All interpreted JavaScript functions share one frame, which has one of these names. It counts as the
/// script function [`INTERPRETED`], so that their time is not taken for their caller's.
const V8_INTERPRETER_NAMES: [&str; 2] =
    ["Builtins_InterpreterEntryTrampoline", "Builtin:InterpreterEntryTrampoline"];
const INTERPRETED: ScriptName<'static> = ScriptName::without_source("[interpreted]");

/// Identifies a function in its source. It may have been compiled several times, under different symbols.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScriptName<'a> {
    /// The qualified name, without the file and the runtime's tags.
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    column: Option<u32>,
}

impl<'a> ScriptName<'a> {
    const fn without_source(name: &'a str) -> Self {
        Self { name, file: None, line: None, column: None }
    }

    /// Parses a symbol of a perf map. Returns `None` for a runtime's own code, and keeps an unknown form whole.
    fn parse(symbol: &'a str) -> Option<Self> {
        let unparsed = Self::without_source(symbol);
        match symbol.split_once(':') {
            Some((tag, _)) if V8_RUNTIME_TAGS.contains(&tag) => None,
            Some((tag, rest)) if V8_FUNCTION_TAGS.contains(&tag) => {
                Some(Self::parse_v8(rest.trim_start_matches(V8_TIER_MARKS)).unwrap_or(unparsed))
            }
            _ => Some(unparsed),
        }
    }

    /// Parses `NAME FILE:LINE:COLUMN`. Older versions of V8 give no column, and both the name and the file
    /// can have spaces.
    fn parse_v8(text: &'a str) -> Option<Self> {
        let split_number = |text: &'a str| {
            let (rest, number) = text.rsplit_once(':')?;
            Some((rest, number.parse::<u32>().ok()?))
        };
        let (text, last_number) = split_number(text)?;
        let (text, line, column) = match split_number(text) {
            Some((text, line)) => (text, line, Some(last_number)),
            None => (text, last_number, None),
        };
        let path_starts = [" /", " file:"].into_iter().filter_map(|start| text.find(start));
        let space = path_starts.min().or_else(|| text.rfind(' '))?;
        let name = if space == 0 { "(anonymous)" } else { &text[..space] };
        let file = Some(&text[space + 1..]).filter(|file| !file.is_empty());
        Some(Self { name, file, line: Some(line), column })
    }
}

/// Says which script function, if any, each of a window's functions is a compiled version of.
pub struct ScriptIndex<'a> {
    tables: &'a StackTables,
    /// The distinct script functions.
    pub names: Vec<ScriptName<'a>>,
    /// For each of the window's functions, the index of its script function in `names`.
    pub by_function: Vec<Option<usize>>,
}

/// A stack frame that belongs to a script function.
#[derive(Clone, Copy)]
pub struct ScriptFrame {
    /// An index into the `names` of the script functions.
    pub script: usize,
    /// An index into the window's functions.
    pub function: usize,
}

impl<'a> ScriptIndex<'a> {
    pub fn new(tables: &'a StackTables) -> Self {
        let has_perf_map = tables.functions.iter().any(|function| function.kind == FunctionKind::Jit);
        // Beside Python, generated code that has no source is a kernel that Python has called, such as oneDNN's.
        // Only a JVM's methods have no source either.
        let has_kernels = tables.functions.iter().any(|function| function.python().is_some())
            && !tables.modules.iter().any(|module| module.name == "libjvm.so");
        let mut names: IndexSet<ScriptName<'a>> = IndexSet::default();
        let mut by_function = Vec::with_capacity(tables.functions.len());
        for function in &tables.functions {
            let name = match &function.kind {
                _ if tables.frame_choice == FrameChoice::Native => None,
                FunctionKind::Native if has_perf_map && V8_INTERPRETER_NAMES.contains(&&*function.name) => {
                    Some(INTERPRETED)
                }
                FunctionKind::Native | FunctionKind::Operator | FunctionKind::GpuWork => None,
                FunctionKind::Jit => {
                    ScriptName::parse(&function.name).filter(|name| name.line.is_some() || !has_kernels)
                }
                FunctionKind::Python(python) => Some(ScriptName {
                    name: &python.name,
                    file: Some(&python.file),
                    line: python.first_line,
                    column: None,
                }),
                FunctionKind::UnreadPython => Some(ScriptName::without_source(&function.name)),
            };
            by_function.push(name.map(|name| names.insert_full(name).0));
        }
        Self { tables, names: names.into_iter().collect(), by_function }
    }

    /// Returns the frames of script functions on a stack, innermost first.
    pub fn on_stack(&self, node: u32) -> impl Iterator<Item = ScriptFrame> {
        let functions = self.tables.frames(node).map(|frame| frame.function);
        functions.filter_map(|function| Some(ScriptFrame { script: self.by_function[function]?, function }))
    }

    /// Returns the functions that a diff gives a stack's weight to: the one whose machine code it is in, and the
    /// innermost script function, which runs in its interpreter's code.
    pub fn charged_functions(&self, node: u32) -> impl Iterator<Item = usize> {
        let own_function = self.tables.own_function(self.tables.nodes[node as usize].location);
        let script = self.on_stack(node).next().map(|frame| frame.function);
        iter::once(own_function).chain(script.filter(|script| *script != own_function))
    }
}

/// The samples of one script function.
pub struct ScriptFunction<'a, A = Amount> {
    pub name: ScriptName<'a>,
    /// Its symbol on stacks. If it was compiled several times, this is the version with the most weight.
    pub symbol: &'a Function,
    /// The index of `symbol` in the profile.
    pub index: usize,
    /// The symbols of its other versions that are on some stack.
    pub other_symbols: Vec<&'a Function>,
    /// The samples in which it is the innermost script function, including the native code that it called.
    pub own: A,
    /// The samples that have it anywhere on their stack. A recursive function counts once.
    pub total: A,
}

/// Returns every script function that is on some stack, hottest first.
pub fn functions<A: StackAmount>(profile: &Profile<A>) -> Vec<ScriptFunction<'_, A>> {
    let scripts = ScriptIndex::new(&profile.tables);
    if scripts.names.is_empty() {
        return Vec::new();
    }
    let mut sums = StackSums::new(scripts.names.len());
    let mut symbol_weights = vec![None::<u64>; scripts.by_function.len()];
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let weight = amount.weight();
        for (depth, ScriptFrame { script, function }) in scripts.on_stack(stack.node).enumerate() {
            if depth == 0 {
                sums.add_own(script, amount);
            }
            let symbol_weight = symbol_weights[function].get_or_insert(0);
            if sums.add_total(script, stack_index, amount) {
                add_to(symbol_weight, weight);
            }
        }
    }

    let mut symbols = vec![Vec::new(); scripts.names.len()];
    for (function, weight) in symbol_weights.iter().enumerate() {
        if let (Some(script), Some(weight)) = (scripts.by_function[function], weight) {
            symbols[script].push((Reverse(*weight), function));
        }
    }
    let all_functions = &profile.tables.functions;
    let mut functions = Vec::new();
    for (script, SelfAndTotal { own, total }) in sums.finish().into_iter().enumerate() {
        symbols[script].sort_unstable();
        if let [(_, index), others @ ..] = &symbols[script][..] {
            functions.push(ScriptFunction {
                name: scripts.names[script],
                symbol: &all_functions[*index],
                index: *index,
                other_symbols: others.iter().map(|(_, other)| &all_functions[*other]).collect(),
                own,
                total,
            });
        }
    }
    functions
        .sort_by_cached_key(|script| (Reverse((script.own.weight(), script.total.weight())), script.name));
    functions
}

/// Returns the symbol under which a report shows each script function.
pub fn symbols(profile: &Profile) -> HashMap<ScriptName<'_>, &Function> {
    functions(profile).into_iter().map(|script| (script.name, script.symbol)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_names_of_v8_and_keeps_any_other() {
        for (symbol, expected) in [
            ("JS:*'get size /my app/a.js:3:19", Some(("get size", Some("/my app/a.js"), Some(3)))),
            ("JS:~ node:internal/main:1:1", Some(("(anonymous)", Some("node:internal/main"), Some(1)))),
            ("LazyCompile:*f file:///a.mjs:7", Some(("f", Some("file:///a.mjs"), Some(7)))),
            ("Builtin:JsonParse", None),
            ("int Main.fib(int)", Some(("int Main.fib(int)", None, None))),
        ] {
            let parsed = ScriptName::parse(symbol).map(|script| (script.name, script.file, script.line));
            assert_eq!(parsed, expected, "{symbol}");
        }
    }
}
