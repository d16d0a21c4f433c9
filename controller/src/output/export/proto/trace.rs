//! The messages of Perfetto's `trace.proto`. Where a name differs, its comment gives Perfetto's name.

// These are the values of `Event::kind`.
pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;

/// The flag of a packet that begins a sequence, before which nothing is interned.
pub const STATE_CLEARED: u32 = 1;

/// The flag of a packet that refers to interned data or to defaults.
pub const NEEDS_STATE: u32 = 2;

#[derive(Clone, prost::Message)]
pub struct Trace {
    #[prost(message, repeated, tag = "1")]
    pub packets: Vec<Packet>,
}

/// Perfetto's `TracePacket`.
#[derive(Clone, prost::Message)]
pub struct Packet {
    #[prost(uint64, optional, tag = "8")]
    pub time_ns: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub sequence: u32,
    #[prost(message, optional, tag = "11")]
    pub event: Option<Event>,
    #[prost(message, optional, tag = "12")]
    pub interned: Option<Interned>,
    #[prost(uint32, tag = "13")]
    pub flags: u32,
    #[prost(message, optional, tag = "59")]
    pub defaults: Option<Defaults>,
    #[prost(message, optional, tag = "60")]
    pub track: Option<Track>,
    #[prost(message, optional, tag = "66")]
    pub sample: Option<Sample>,
}

/// Perfetto's `TracePacketDefaults`.
#[derive(Clone, prost::Message)]
pub struct Defaults {
    #[prost(message, optional, tag = "12")]
    pub samples: Option<SampleDefaults>,
}

/// Perfetto's `PerfSampleDefaults`.
#[derive(Clone, prost::Message)]
pub struct SampleDefaults {
    #[prost(message, optional, tag = "1")]
    pub timebase: Option<Timebase>,
}

/// Perfetto's `PerfEvents.Timebase`.
#[derive(Clone, prost::Message)]
pub struct Timebase {
    #[prost(string, tag = "10")]
    pub name: String,
}

/// Perfetto's `TrackDescriptor`.
#[derive(Clone, prost::Message)]
pub struct Track {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<Process>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<Thread>,
    #[prost(uint64, tag = "5")]
    pub parent: u64,
    #[prost(message, optional, tag = "8")]
    pub counter: Option<Counter>,
}

/// Perfetto's `ProcessDescriptor`.
#[derive(Clone, prost::Message)]
pub struct Process {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(string, tag = "6")]
    pub name: String,
}

/// Perfetto's `ThreadDescriptor`.
#[derive(Clone, prost::Message)]
pub struct Thread {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint32, tag = "2")]
    pub tid: u32,
    #[prost(string, tag = "5")]
    pub name: String,
}

/// Perfetto's `CounterDescriptor`.
#[derive(Clone, prost::Message)]
pub struct Counter {
    #[prost(string, tag = "6")]
    pub unit: String,
}

/// Perfetto's `TrackEvent`.
#[derive(Clone, prost::Message)]
pub struct Event {
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<Annotation>,
    #[prost(uint32, tag = "9")]
    pub kind: u32,
    #[prost(uint64, tag = "11")]
    pub track: u64,
    #[prost(string, tag = "23")]
    pub name: String,
    #[prost(double, optional, tag = "44")]
    pub value: Option<f64>,
}

/// Perfetto's `DebugAnnotation`.
#[derive(Clone, prost::Message)]
pub struct Annotation {
    #[prost(uint64, optional, tag = "3")]
    pub number: Option<u64>,
    #[prost(string, optional, tag = "6")]
    pub text: Option<String>,
    #[prost(string, tag = "10")]
    pub name: String,
}

impl Annotation {
    pub fn of_text(name: &str, text: &str) -> Self {
        Self { name: name.into(), number: None, text: Some(text.into()) }
    }
}

/// Perfetto's `InternedData`.
#[derive(Clone, prost::Message)]
pub struct Interned {
    #[prost(message, repeated, tag = "5")]
    pub function_names: Vec<InternedString>,
    #[prost(message, repeated, tag = "6")]
    pub frames: Vec<Frame>,
    #[prost(message, repeated, tag = "7")]
    pub stacks: Vec<Stack>,
    #[prost(message, repeated, tag = "17")]
    pub module_names: Vec<InternedString>,
    #[prost(message, repeated, tag = "19")]
    pub modules: Vec<Module>,
}

#[derive(Clone, prost::Message)]
pub struct InternedString {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(string, tag = "2")]
    pub text: String,
}

/// Perfetto's `Mapping`.
#[derive(Clone, prost::Message)]
pub struct Module {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "7")]
    pub name: u32,
}

#[derive(Clone, prost::Message)]
pub struct Frame {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub name: u32,
    #[prost(uint32, tag = "3")]
    pub module: u32,
    #[prost(uint32, tag = "4")]
    pub offset: u32,
}

/// Perfetto's `PerfSample`.
#[derive(Clone, prost::Message)]
pub struct Sample {
    #[prost(uint32, optional, tag = "1")]
    pub cpu: Option<u32>,
    #[prost(uint32, tag = "2")]
    pub pid: u32,
    #[prost(uint32, tag = "3")]
    pub tid: u32,
    #[prost(uint32, tag = "4")]
    pub stack: u32,
    #[prost(uint64, tag = "6")]
    pub timebase_count: u64,
}

/// Perfetto's `Callstack`.
#[derive(Clone, prost::Message)]
pub struct Stack {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// The ids of the frames, outermost first.
    #[prost(uint32, repeated, packed = "false", tag = "2")]
    pub frames: Vec<u32>,
}
