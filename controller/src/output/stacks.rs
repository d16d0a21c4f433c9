//! What the HTML page and the exports share when they write call stacks.

use crate::analysis::Function;

/// The name of the frame that stands in for the missing root of a truncated stack, so that no tool draws
/// the stack as if it were whole.
pub const TRUNCATED_FRAME: &str = "[truncated]";

/// Returns a function's name for a format that may not show modules. A function without a name is called
/// after its module, which keeps the unknown code of different modules apart.
pub fn frame_name(function: &Function) -> String {
    match function.name.as_str() {
        "[unknown]" if function.module != function.name => format!("[unknown in {}]", function.module),
        name => name.into(),
    }
}
