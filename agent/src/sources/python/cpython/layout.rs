//! The offsets of the fields that are read in CPython's structures, on 64-bit Linux.
//!
//! They are what `offsetof` gives with each version's internal headers. The fields have CPython's names.

/// The minor versions of Python 3 that have a layout.
pub const KNOWN_VERSIONS: std::ops::RangeInclusive<u8> = 9..=14;

/// From 3.13 on, `_PyRuntime` begins with `_Py_DebugOffsets`, of which this many words are needed.
pub const DEBUG_OFFSET_WORDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub minor: u8,
    pub is_free_threaded: bool,
    /// The size of `PyObject`. Its last word is the object's type.
    pub header: u64,
    pub states: StateLayout,
    pub frame: FrameLayout,
    pub code: CodeLayout,
    /// A free-threaded build has none.
    pub gil: Option<GilPlace>,
}

/// Where the `_gil_runtime_state` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GilPlace {
    /// It is at this offset in `_PyRuntime`.
    InRuntime(u64),
    /// Each `PyInterpreterState` has a pointer to one at this offset.
    BehindInterpreter(u64),
}

/// The lists of `PyInterpreterState` and `PyThreadState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateLayout {
    pub interpreters_head: u64,
    pub interpreter_next: u64,
    pub threads_head: u64,
    pub thread_next: u64,
    /// The thread's `pthread_t`.
    pub thread_id: u64,
    pub native_thread_id: Option<u64>,
    /// This is an offset in the `cframe` in 3.11 and 3.12, and otherwise in the thread state.
    pub current_frame: u64,
    /// From 3.10 to 3.12, each call of the interpreter's loop has a `cframe` on the C stack.
    pub cframe: Option<CFrameLayout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CFrameLayout {
    pub in_thread_state: u64,
    pub previous: u64,
}

/// `PyFrameObject` before 3.11, and `_PyInterpreterFrame` from then on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLayout {
    pub previous: u64,
    pub code: u64,
    /// This is the index `f_lasti` before 3.11, and a pointer into the bytecode from then on.
    pub instruction: u64,
    /// This is `is_entry` in 3.11, and `owner` from 3.12 on.
    pub kind: u64,
    pub localsplus: u64,
    /// Free-threaded 3.14 gives each thread its own copy of the bytecode.
    pub tlbc_index: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeLayout {
    pub filename: u64,
    /// This is `co_qualname` from 3.11 on.
    pub name: u64,
    pub firstlineno: u64,
    pub linetable: u64,
    /// From 3.12 on, each code object has a number that no other has.
    pub version: Option<u64>,
    pub tlbc: u64,
    pub code_adaptive: u64,
}

impl Layout {
    /// Returns `None` for an unknown version. `debug_offsets` matters from 3.13 on, where the layout of the
    /// states can change from one patch release to the next.
    pub fn of(minor: u8, debug_offsets: Option<&[u64; DEBUG_OFFSET_WORDS]>) -> Option<Self> {
        if !KNOWN_VERSIONS.contains(&minor) {
            return None;
        }
        let (states, is_free_threaded) = match minor {
            ..=12 => (fixed_states(minor), false),
            _ => (described_states(minor, debug_offsets?), debug_offsets?[2] != 0),
        };
        let header = if is_free_threaded { 32 } else { 16 };
        let has_tlbc = is_free_threaded && minor >= 14;
        let gil = match minor {
            ..=10 => GilPlace::InRuntime(352),
            11 => GilPlace::InRuntime(360),
            12 => GilPlace::BehindInterpreter(384),
            13 => GilPlace::BehindInterpreter(debug_offsets?[14]),
            _ => GilPlace::BehindInterpreter(debug_offsets?[15]),
        };
        Some(Self {
            gil: (!is_free_threaded).then_some(gil),
            minor,
            is_free_threaded,
            header,
            states,
            frame: frame_layout(minor, has_tlbc),
            code: code_layout(minor, header, has_tlbc),
        })
    }
}

fn fixed_states(minor: u8) -> StateLayout {
    let cframe = |in_thread_state, previous| Some(CFrameLayout { in_thread_state, previous });
    let (interpreters_head, threads_head, thread_id, native_thread_id, current_frame, cframe) = match minor {
        9 => (32, 8, 176, None, 24, None),
        10 => (32, 8, 176, None, 24, cframe(48, 8)),
        11 => (40, 16, 152, Some(160), 8, cframe(56, 16)),
        _ => (40, 72, 136, Some(144), 0, cframe(56, 8)),
    };
    StateLayout {
        interpreters_head,
        interpreter_next: 0,
        threads_head,
        thread_next: 8,
        thread_id,
        native_thread_id,
        current_frame,
        cframe,
    }
}

fn described_states(minor: u8, words: &[u64; DEBUG_OFFSET_WORDS]) -> StateLayout {
    // The offsets in a thread state come after those in an interpreter state, of which 3.14 has three more.
    let thread = if minor == 13 { 21 } else { 24 };
    StateLayout {
        interpreters_head: words[5],
        interpreter_next: words[8],
        threads_head: words[9],
        thread_next: words[thread],
        current_frame: words[thread + 2],
        thread_id: words[thread + 3],
        native_thread_id: Some(words[thread + 4]),
        cframe: None,
    }
}

fn frame_layout(minor: u8, has_tlbc: bool) -> FrameLayout {
    let (previous, code, instruction, kind, localsplus) = match minor {
        9 => (24, 32, 104, 0, 360),
        10 => (24, 32, 96, 0, 352),
        11 => (48, 32, 56, 68, 72),
        12 | 13 => (8, 0, 56, 70, 72),
        _ => (8, 0, 56, if has_tlbc { 78 } else { 74 }, 80),
    };
    FrameLayout { previous, code, instruction, kind, localsplus, tlbc_index: has_tlbc.then_some(72) }
}

fn code_layout(minor: u8, header: u64, has_tlbc: bool) -> CodeLayout {
    let (filename, name, firstlineno, linetable, code_adaptive) = match minor {
        9 | 10 => (88, 96, 24, 104, 0),
        11 => (96, 112, 56, 120, 168),
        12 => (96, 112, 52, 120, 176),
        13 => (96, 112, 52, 120, 184),
        _ => (96, 112, 52, 120, if has_tlbc { 200 } else { 192 }),
    };
    CodeLayout {
        filename: header + filename,
        name: header + name,
        firstlineno: header + firstlineno,
        linetable: header + linetable,
        version: (minor >= 12).then_some(header + 76),
        tlbc: header + 192,
        code_adaptive: header + code_adaptive,
    }
}
