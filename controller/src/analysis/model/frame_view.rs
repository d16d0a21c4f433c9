//! A stack frame in the plain form that both a profile's stacks and a dump's can be given in.

use super::function::Function;
use super::profile::{StackTables, SymbolizedLocation};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameView<'a> {
    /// For a Python function this is its qualified name alone.
    pub name: &'a str,
    pub module: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    pub is_python: bool,
}

impl<'a> FrameView<'a> {
    pub fn of_function(function: &'a Function) -> Self {
        let file = function.python().map(|python| &*python.file);
        Self {
            name: function.plain_name(),
            module: &function.module,
            file,
            line: None,
            is_python: file.is_some(),
        }
    }

    /// Whether the frame has a name, and not a placeholder such as `libc.so.6+0x15ae0`.
    pub fn is_named(&self) -> bool {
        !self.name.starts_with('[') && !self.name.contains("+0x")
    }

    /// Returns the name without any parameters or template arguments.
    pub fn bare_name(&self) -> &'a str {
        let opens_arguments = |at: &usize| *at > 0 && !self.name[*at..].starts_with("(anonymous namespace)");
        let end = self.name.match_indices(['(', '<']).map(|(at, _)| at).find(opens_arguments);
        &self.name[..end.unwrap_or(self.name.len())]
    }
}

impl StackTables {
    /// Returns the frames of a location, innermost first.
    pub fn views_at<'a>(
        &'a self,
        location: &'a SymbolizedLocation,
    ) -> impl DoubleEndedIterator<Item = FrameView<'a>> {
        location.frames.iter().enumerate().map(|(depth, frame)| {
            let view = FrameView::of_function(&self.functions[frame.function]);
            match location.line_at(depth) {
                Some(line) => FrameView { file: Some(&line.file), line: Some(line.number), ..view },
                None => view,
            }
        })
    }

    /// Returns the frames of a stack, innermost first.
    pub fn views(&self, node: u32) -> Vec<FrameView<'_>> {
        self.code_locations(node).flat_map(|location| self.views_at(location)).collect()
    }
}
