//! The functions of Python, JavaScript and other runtimes that write a perf map.
//!
//! Their time is mostly in native code, such as the interpreter's, so a sample counts for the innermost
//! script function on its stack. Every view takes its figures from here.

use std::cmp::Reverse;

use super::model::{Amount, Code, Function, Profile};
use crate::support::table::Table;

/// V8 gives these tags to its own machine code, which works for the function that called it.
const V8_RUNTIME: [&str; 4] = ["Builtin", "BytecodeHandler", "Handler", "Stub"];

/// V8 gives these tags to compiled JavaScript. One of the marks follows, for the compiler that made it.
const V8_FUNCTIONS: [&str; 6] = ["JS", "LazyCompile", "Function", "InterpretedFunction", "Script", "Eval"];
const V8_TIER_MARKS: [char; 5] = ['~', '^', '+', '*', '\''];

/// All interpreted JavaScript functions share this frame. Their time is not their caller's.
const V8_INTERPRETER: [&str; 2] =
    ["Builtins_InterpreterEntryTrampoline", "Builtin:InterpreterEntryTrampoline"];
const INTERPRETED: ScriptName<'static> =
    ScriptName { name: "[interpreted]", file: None, line: None, column: None };

/// A function in its source, which may have been compiled several times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScriptName<'a> {
    /// The qualified name alone.
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    column: Option<u32>,
}

impl<'a> ScriptName<'a> {
    /// `None` for a runtime's own code.
    fn parse(symbol: &'a str) -> Option<Self> {
        let whole = Self { name: symbol, file: None, line: None, column: None };
        if let Some((name, file)) = symbol.strip_prefix("py::").and_then(|rest| rest.split_once(':')) {
            return Some(Self { name, file: Some(file), ..whole });
        }
        match symbol.split_once(':') {
            Some((tag, _)) if V8_RUNTIME.contains(&tag) => None,
            Some((tag, rest)) if V8_FUNCTIONS.contains(&tag) => {
                Some(Self::parse_v8(rest.trim_start_matches(V8_TIER_MARKS)).unwrap_or(whole))
            }
            _ => Some(whole),
        }
    }

    /// Reads `NAME FILE:LINE:COLUMN`. Older versions have no column, and both texts can have spaces.
    fn parse_v8(text: &'a str) -> Option<Self> {
        let split_number = |text: &'a str| {
            let (rest, number) = text.rsplit_once(':')?;
            Some((rest, number.parse::<u32>().ok()?))
        };
        let (text, last) = split_number(text)?;
        let (text, line, column) = match split_number(text) {
            Some((text, line)) => (text, line, Some(last)),
            None => (text, last, None),
        };
        let path_starts = [" /", " file:"].into_iter().filter_map(|start| text.find(start));
        let space = path_starts.min().or_else(|| text.rfind(' '))?;
        let name = if space == 0 { "(anonymous)" } else { &text[..space] };
        let file = Some(&text[space + 1..]).filter(|file| !file.is_empty());
        Some(Self { name, file, line: Some(line), column })
    }
}

/// Which script function each of a window's functions is.
pub struct Scripts<'a> {
    code: &'a Code,
    pub names: Vec<ScriptName<'a>>,
    /// For each of [`Code::functions`], its place in `names`.
    pub places: Vec<Option<usize>>,
}

impl<'a> Scripts<'a> {
    pub fn of(code: &'a Code) -> Self {
        let mut names = Table::default();
        let has_perf_map = code.functions.iter().any(|function| function.is_jit);
        let place = |function: &'a Function| {
            let name = if has_perf_map && V8_INTERPRETER.contains(&&*function.name) {
                INTERPRETED
            } else {
                ScriptName::parse(function.is_jit.then_some(&function.name)?)?
            };
            Some(names.number(name) as usize)
        };
        let places = code.functions.iter().map(place).collect();
        Self { code, names: names.all, places }
    }

    /// The script functions on a stack, innermost first: each one's place in `names` and in [`Code::functions`].
    pub fn on_stack(&self, node: u32) -> impl Iterator<Item = (usize, usize)> {
        self.code.frames(node).filter_map(|frame| Some((self.places[frame.function]?, frame.function)))
    }
}

pub struct ScriptFunction<'a> {
    pub name: ScriptName<'a>,
    /// What stacks call it. Where it was compiled several times, this is the version on most of them.
    pub symbol: &'a Function,
    /// As the innermost script function, with the native code that it called.
    pub own: Amount,
    /// Anywhere on the stack, once however often it recurs.
    pub total: Amount,
}

/// Every script function that is on some stack, hottest first.
pub fn functions(profile: &Profile) -> Vec<ScriptFunction<'_>> {
    let scripts = Scripts::of(&profile.code);
    if scripts.names.is_empty() {
        return Vec::new();
    }
    let mut own = vec![Amount::default(); scripts.names.len()];
    let mut total = own.clone();
    let mut last_stack = vec![usize::MAX; own.len()];
    let mut symbol_weights = vec![0_u64; scripts.places.len()];
    for (stack, (site, amount)) in profile.stacks.iter().enumerate() {
        for (depth, (script, symbol)) in scripts.on_stack(site.node).enumerate() {
            if depth == 0 {
                own[script] += *amount;
            }
            if std::mem::replace(&mut last_stack[script], stack) != stack {
                total[script] += *amount;
                symbol_weights[symbol] = symbol_weights[symbol].saturating_add(amount.weight);
            }
        }
    }
    let mut symbols: Vec<usize> =
        (0..symbol_weights.len()).filter(|symbol| symbol_weights[*symbol] > 0).collect();
    symbols.sort_by_key(|symbol| (scripts.places[*symbol], Reverse(symbol_weights[*symbol])));
    symbols.dedup_by_key(|symbol| scripts.places[*symbol]);
    let function = |symbol: usize| {
        let script = scripts.places[symbol]?;
        let symbol = &profile.code.functions[symbol];
        Some(ScriptFunction { name: scripts.names[script], symbol, own: own[script], total: total[script] })
    };
    let mut functions: Vec<ScriptFunction<'_>> = symbols.into_iter().filter_map(function).collect();
    functions.sort_by_key(|function| (Reverse((function.own.weight, function.total.weight)), function.name));
    functions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_names_of_python_and_v8_and_keeps_any_other() {
        for (symbol, expected) in [
            ("py::A.run.<locals>.f:/a:b.py", Some(("A.run.<locals>.f", Some("/a:b.py"), None))),
            ("py::_load:<frozen importlib>", Some(("_load", Some("<frozen importlib>"), None))),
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
