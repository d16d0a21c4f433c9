//! The page's tables of functions, lines and modules. They are summed by the code that sums a text report.

use std::cmp::Reverse;

use super::function_table::FunctionTable;
use super::steps::ByStep;
use super::table::{Column, Format, Row, Table};
use super::timed_profile::TimedProfile;
use crate::analysis::hotness::{self, Hotness};
use crate::analysis::lines::{self, ChargedLine, SortOrder};
use crate::analysis::{FunctionKind, Profile, calls, scripts};
use crate::output::text::names::{fit_name, fit_python_line};

const NAME_WIDTH: usize = 60;

const SELF_AND_TOTAL: [Column; 2] =
    [Column::timed("self", Format::Share), Column::timed("total", Format::Share)];

/// Makes the tables of one profile.
pub struct CodeTables<'t> {
    profile: &'t Profile<ByStep>,
    weight: ByStep,
    /// The page's number for each of the profile's functions.
    numbers: Vec<u32>,
}

impl<'t> CodeTables<'t> {
    pub fn new<'a>(timed: &'t TimedProfile<'a>, functions: &mut FunctionTable<'a>) -> Self {
        let numbers = functions.intern_all(&timed.profile.tables);
        Self { profile: &timed.by_step, weight: timed.weight(), numbers }
    }

    /// Ranks functions by their own machine code, which includes what is inlined into it.
    pub fn functions(&self) -> Table {
        let has_own_code = self.profile.tables.has_own_code();
        let rows = self.hottest().map(|hotness| Row {
            function: Some(self.numbers[hotness.index]),
            label: None,
            remark: match hotness.mostly_in {
                Some(inlined) => Some(format!("mostly in inlined {}", fit_name(inlined, NAME_WIDTH))),
                None => (!has_own_code[hotness.index]).then(|| "inlined".into()),
            },
            texts: vec![hotness.function.module.clone()],
            amounts: vec![Some(hotness.own_code), Some(hotness.total)],
        });
        Table {
            note: "A function's self includes the code that is inlined into it.",
            rows: rows.collect(),
            ..self.empty_table("hottest", "Hottest functions", &["function", "module"])
        }
    }

    pub fn operators(&self) -> Table {
        let operators = self.hottest().filter(|hotness| hotness.function.kind == FunctionKind::Operator);
        let rows = operators.map(|hotness| Row {
            function: Some(self.numbers[hotness.index]),
            amounts: vec![Some(hotness.own_code), Some(hotness.total)],
            ..Row::default()
        });
        Table { rows: rows.collect(), ..self.empty_table("operators", "Hottest operators", &["operator"]) }
    }

    pub fn scripts(&self) -> Table {
        let rows = scripts::functions(self.profile).into_iter().map(|script| Row {
            function: Some(self.numbers[script.index]),
            label: script.name.file.map(|_| script.name.name.into()),
            remark: None,
            texts: vec![match script.name.file {
                Some(file) => fit_python_line(file, script.name.line, NAME_WIDTH),
                None => script.symbol.module.clone(),
            }],
            amounts: vec![Some(script.own), Some(script.total)],
        });
        Table {
            note: "A function's self includes the native code that it calls.",
            rows: rows.collect(),
            ..self.empty_table("scripts", "Hottest script functions", &["function", "file"])
        }
    }

    pub fn script_lines(&self) -> Table {
        self.line_table("script-lines", "Hottest script lines", lines::of_python(self.profile))
    }

    /// Ranks the lines of the functions that hold the machine code, which are charged with what is inlined there.
    pub fn lines(&self) -> Table {
        Table {
            note: "Of code with debug information. Self includes what is inlined there.",
            ..self.line_table("lines", "Hottest lines", lines::of_all_functions(self.profile, SortOrder::Own))
        }
    }

    pub fn inlined_lines(&self) -> Table {
        let lines = lines::of_inlined_code(self.profile, None, SortOrder::Own);
        self.line_table("inlined-lines", "Hottest lines of inlined code", lines)
    }

    /// Ranks the lines of the function with that index.
    pub fn lines_of(&self, index: usize) -> Table {
        let function = &self.profile.tables.functions[index];
        let mut lines = match function.python() {
            Some(_) => lines::of_python(self.profile),
            None => lines::of_function(self.profile, index, SortOrder::Own),
        };
        lines.retain(|line| self.numbers[line.line.function] == self.numbers[index]);
        self.line_table("own-lines", &format!("Lines of {}", fit_name(function, NAME_WIDTH)), lines)
    }

    pub fn modules(&self) -> Table {
        let rows = calls::by_module(self.profile).into_iter().map(|(module, weights)| Row {
            texts: vec![module.into()],
            amounts: vec![Some(weights)],
            ..Row::default()
        });
        Table {
            columns: SELF_AND_TOTAL[..1].into(),
            rows: rows.collect(),
            ..self.empty_table("by-module", "By module", &["module"])
        }
    }

    fn hottest(&self) -> impl Iterator<Item = Hotness<'t, ByStep>> {
        let mut functions = hotness::by_function(self.profile);
        functions.sort_by_cached_key(|hotness| Reverse(hotness.own_code.total()));
        functions.into_iter()
    }

    fn line_table(&self, id: &'static str, title: &str, lines: Vec<ChargedLine<'_, ByStep>>) -> Table {
        let rows = lines.into_iter().map(|ChargedLine { line, amounts }| Row {
            function: Some(self.numbers[line.function]),
            label: self.profile.tables.functions[line.function].python().map(|python| python.name.clone()),
            remark: None,
            texts: vec![fit_python_line(line.file, Some(line.number), NAME_WIDTH)],
            amounts: vec![Some(amounts.own), Some(amounts.total)],
        });
        Table { rows: rows.collect(), ..self.empty_table(id, title, &["function", "line"]) }
    }

    fn empty_table(&self, id: &'static str, title: &str, headings: &'static [&'static str]) -> Table {
        let (columns, whole) = (SELF_AND_TOTAL.into(), self.weight.clone());
        Table { id, title: title.into(), headings, columns, whole, ..Table::default() }
    }
}
