//! Reads code objects, and caches them by their addresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use perftap_common::process::Pid;
use perftap_common::recording::frame::PythonLine;

use super::binary::Interpreter;
use super::lines::line_at;
use super::memory::Memory;
use super::objects::{read_bytes, read_string, type_of};
use crate::runtime::QuickMap;

const MAX_LINE_TABLE_BYTES: u64 = 1 << 20;

/// The cache is emptied when it holds this much.
const MAX_CACHED_BYTES: usize = 4 << 20;

/// What a recording needs of one code object.
pub struct CodeObject {
    /// A number that no other of these has.
    pub id: u64,
    pub function: String,
    pub file: String,
    minor: u8,
    fields: Fields,
    line_table: Vec<u8>,
}

/// The fields by which a code object is told from an earlier one at the same address.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fields {
    name: u64,
    filename: u64,
    linetable: u64,
    firstlineno: u32,
    version: u32,
}

impl CodeObject {
    /// Returns the place in the source of the instruction that is `offset` bytes into the bytecode.
    pub fn line_at(&self, offset: u32) -> PythonLine {
        PythonLine {
            function: self.function.clone(),
            file: self.file.clone(),
            first_line: self.first_line(),
            line: self.line_number_at(offset),
        }
    }

    pub fn first_line(&self) -> u32 {
        self.fields.firstlineno
    }

    pub fn line_number_at(&self, offset: u32) -> u32 {
        line_at(self.minor, &self.line_table, self.first_line(), offset)
    }

    /// Whether this is the code that 3.13 and later put below `__init__`, to check its result.
    pub fn is_shim(&self) -> bool {
        self.file == "__init__"
    }
}

#[derive(Default)]
pub struct CodeCache {
    by_address: QuickMap<(Pid, u64), Arc<CodeObject>>,
    bytes: usize,
    function: String,
    file: String,
}

impl CodeCache {
    /// Returns the code object at `address`, or `None` if something else is there.
    pub fn read(
        &mut self,
        memory: &mut Memory,
        pid: Pid,
        interpreter: &Interpreter,
        address: u64,
    ) -> Option<Arc<CodeObject>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let layout = &interpreter.layout;
        let object_type = type_of(memory, layout, address)?;
        if interpreter.code_type.is_some_and(|code_type| code_type != object_type) {
            return None;
        }
        let fields = Fields {
            name: memory.word(address, layout.code.name)?,
            filename: memory.word(address, layout.code.filename)?,
            linetable: memory.word(address, layout.code.linetable)?,
            firstlineno: memory.u32(address, layout.code.firstlineno)?,
            version: layout.code.version.map_or(Some(0), |offset| memory.u32(address, offset))?,
        };
        let cached = self.by_address.get(&(pid, address)).filter(|code| code.fields == fields);
        if fields.version != 0 && cached.is_some() {
            return cached.cloned();
        }

        // The allocator readily gives a new code object, and each of its parts, the addresses of a freed one.
        // So with no version the names are compared too, and the lines of code that was compiled from a string.
        read_string(memory, layout, fields.name, &mut self.function)?;
        read_string(memory, layout, fields.filename, &mut self.file)?;
        let cached = cached.filter(|code| code.function == self.function && code.file == self.file);
        if cached.is_some() && !self.file.starts_with('<') {
            return cached.cloned();
        }
        let line_table = read_bytes(memory, layout, fields.linetable, MAX_LINE_TABLE_BYTES)?;
        if cached.is_some_and(|code| code.line_table == line_table) {
            return cached.cloned();
        }

        if self.bytes > MAX_CACHED_BYTES {
            self.by_address.clear();
            self.bytes = 0;
        }
        self.bytes += size_of::<CodeObject>() + self.function.len() + self.file.len() + line_table.len();
        let code = Arc::new(CodeObject {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            function: self.function.clone(),
            file: self.file.clone(),
            minor: layout.minor,
            fields,
            line_table,
        });
        self.by_address.insert((pid, address), Arc::clone(&code));
        Some(code)
    }
}
