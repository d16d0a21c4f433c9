//! Numbers the functions of all of a page's windows alike, so that the page can compare the windows.

use indexmap::IndexMap;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::analysis::scripts::{ScriptIndex, ScriptName};
use crate::analysis::{Function, FunctionKind, StackTables};
use crate::output::text::names::{fit_kernel, fit_name_and_file, fit_symbol};
use crate::recording::merge::IndexSet;

const LABEL_WIDTH: usize = 80;

/// A name of C++ or Rust can be shorter, since it loses only parameters, template arguments and outer scopes.
const SCOPED_LABEL_WIDTH: usize = 52;

/// Functions are matched as `diff` matches them.
#[derive(Default)]
pub struct FunctionTable<'a> {
    functions: IndexMap<(&'a str, &'a str), PageFunction<'a>, foldhash::fast::RandomState>,
    scripts: IndexSet<ScriptName<'a>>,
}

#[derive(Default, Serialize)]
pub struct PageFunction<'a> {
    /// The name on stacks.
    name: &'a str,
    /// The module in which it was first seen.
    module: &'a str,
    /// The name to show, unless that is the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    /// The number of the script function that it is a version of.
    #[serde(skip_serializing_if = "Option::is_none")]
    script: Option<u32>,
    /// Whether it is a function of Python, or stands for the ones that were not read.
    #[serde(skip_serializing_if = "Option::is_none")]
    python: Option<&'static str>,
}

#[derive(Serialize)]
pub struct PageScript<'a> {
    name: &'a str,
    file: Option<&'a str>,
    line: Option<u32>,
}

impl<'a> FunctionTable<'a> {
    /// Returns the number of each function in the tables.
    pub fn intern_all(&mut self, tables: &'a StackTables) -> Vec<u32> {
        let index = ScriptIndex::new(tables);
        let mut numbers = Vec::with_capacity(tables.functions.len());
        for (function, script) in tables.functions.iter().zip(&index.by_function) {
            let number = self.intern(function);
            if let Some(script) = script {
                let script = self.intern_script(index.names[*script]);
                self.functions[number as usize].script.get_or_insert(script);
            }
            numbers.push(number);
        }
        numbers
    }

    pub fn intern(&mut self, function: &'a Function) -> u32 {
        let entry = self.functions.entry(function.identity());
        let number = entry.index() as u32;
        entry.or_insert_with(|| PageFunction {
            name: &function.name,
            module: &function.module,
            label: Some(label_of(function)).filter(|label| *label != function.name),
            script: None,
            python: match function.kind {
                FunctionKind::Python(_) => Some("read"),
                FunctionKind::UnreadPython => Some("unread"),
                _ => None,
            },
        });
        number
    }

    /// Returns the number of a frame that only the page draws.
    pub fn intern_mark(&mut self, name: &'a str) -> u32 {
        let entry = self.functions.entry((name, ""));
        let number = entry.index() as u32;
        entry.or_insert(PageFunction { name, ..PageFunction::default() });
        number
    }

    pub fn intern_script(&mut self, name: ScriptName<'a>) -> u32 {
        self.scripts.insert_full(name).0 as u32
    }

    /// Returns the functions and the script functions, in the order of their numbers.
    pub fn finish(self) -> (Vec<PageFunction<'a>>, Vec<PageScript<'a>>) {
        let scripts = self.scripts.into_iter().map(|ScriptName { name, file, line, .. }| PageScript {
            name,
            file,
            line,
        });
        (self.functions.into_values().collect(), scripts.collect())
    }
}

fn label_of(function: &Function) -> String {
    // The first thing that a symbol of V8 gives up is its directory, which would hide the file and the line.
    let has_directory = [" /", " file:/"].iter().any(|start| function.name.contains(start));
    if function.kind == FunctionKind::Jit && has_directory {
        fit_symbol(&function.name, LABEL_WIDTH.min(function.name.width().saturating_sub(1)))
    } else if function.kind == FunctionKind::GpuWork {
        fit_kernel(&function.name, LABEL_WIDTH)
    } else if function.plain_name().contains("::") {
        fit_symbol(&function.name, SCOPED_LABEL_WIDTH)
    } else {
        fit_name_and_file(function, LABEL_WIDTH)
    }
}
