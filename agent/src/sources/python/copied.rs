//! The Python frames that a thread copies for itself as it calls a GPU runtime, since they change as soon as it goes on.
//!
//! A copy has four numbers for each frame, innermost first, and then the function's name and file with their lengths.

use perftap_common::recording::frame::{Location, PythonLine};

use super::cpython::Interpreter;
use super::insert;
use super::interleave::FrameAnchor;
use crate::perf::ring_bytes::FieldReader;
use crate::sources::context::stage::UnwoundStack;

/// Adds the frames of a copy to the stack that it was taken with.
pub fn add_to(stack: &mut UnwoundStack<'_>, copy: &[u8], interpreter: &Interpreter) {
    let (mut reader, mut lines, mut anchors) = (FieldReader(copy), Vec::new(), Vec::new());
    while let Some((line, anchor)) = read_frame(&mut reader) {
        lines.push(stack.tables.intern_location(Location::Python(Box::new(line))));
        anchors.push(anchor);
    }
    if lines.is_empty() {
        insert::mark_unread_if_in_loop(stack, interpreter);
    } else {
        insert::add_lines(stack, &lines, &anchors, interpreter);
    }
}

fn read_frame(reader: &mut FieldReader<'_>) -> Option<(PythonLine, FrameAnchor)> {
    let (is_entry, address) = (reader.u64()? != 0, reader.u64()?);
    let (first_line, line) = (reader.u64()? as u32, reader.u64()? as u32);
    let mut read_text = || {
        let length = reader.u64()?;
        Some(String::from_utf8_lossy(reader.bytes(length)?).into_owned())
    };
    let line = PythonLine { function: read_text()?, file: read_text()?, first_line, line };
    Some((line, FrameAnchor { is_entry, entry_address: (address != 0).then_some(address) }))
}
