//! A record for a plugin, both as Rust owns it and in the C layout of `perftap_plugin.h`.

use std::ffi::{CString, c_char};
use std::ptr;
use std::rc::Rc;

/// The `PERFTAP_RECORD_*` constants of the header.
#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub enum RecordKind {
    #[default]
    Begin = 1,
    Sample = 2,
    Interval = 3,
    Counter = 4,
    Region = 5,
    Warning = 6,
    End = 7,
}

/// A C string that many records can share, as the samples in one function share its name.
pub type SharedCString = Rc<CString>;

/// Converts text to a C string, in which a NUL is spelled `\0`.
pub fn c_string(text: &str) -> SharedCString {
    Rc::new(CString::new(text.replace('\0', "\\0")).unwrap_or_default())
}

/// A record that owns its strings. The fields that its kind does not use keep their defaults.
#[derive(Clone, Default)]
pub struct PluginRecord {
    pub kind: RecordKind,
    pub window: u32,
    pub pid: u32,
    pub tid: u32,
    pub rank: Option<u32>,
    pub time_unix_ns: u64,
    pub duration_ns: u64,
    pub value: u64,
    pub host: Option<SharedCString>,
    pub name: Option<SharedCString>,
    pub why: Option<SharedCString>,
    /// The frames of a stack, or the path of a region, innermost first.
    pub frames: Vec<SharedCString>,
}

/// The header's `perftap_record`.
#[repr(C)]
pub struct RawRecord {
    size: u32,
    kind: RecordKind,
    window: u32,
    pid: u32,
    tid: u32,
    rank: i32,
    time_unix_ns: u64,
    duration_ns: u64,
    value: u64,
    host: *const c_char,
    name: *const c_char,
    why: *const c_char,
    frames: *const *const c_char,
    frame_count: usize,
}

impl PluginRecord {
    /// Returns the array of pointers that [`Self::to_raw`] needs.
    pub fn frame_pointers(&self) -> Vec<*const c_char> {
        self.frames.iter().map(|frame| frame.as_ptr()).collect()
    }

    /// Returns the record in its C layout. The result points into `self` and `frame_pointers`, so it is
    /// valid only as long as both are.
    pub fn to_raw(&self, frame_pointers: &[*const c_char]) -> RawRecord {
        let pointer_or_null =
            |text: &Option<SharedCString>| text.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        RawRecord {
            size: size_of::<RawRecord>() as u32,
            kind: self.kind,
            window: self.window,
            pid: self.pid,
            tid: self.tid,
            rank: self.rank.map_or(-1, u32::cast_signed),
            time_unix_ns: self.time_unix_ns,
            duration_ns: self.duration_ns,
            value: self.value,
            host: pointer_or_null(&self.host),
            name: pointer_or_null(&self.name),
            why: pointer_or_null(&self.why),
            frames: if frame_pointers.is_empty() { ptr::null() } else { frame_pointers.as_ptr() },
            frame_count: frame_pointers.len(),
        }
    }
}
