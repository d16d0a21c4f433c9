//! Perfetto's `trace.proto`.

pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;

messages! {
    Trace { packets: Vec<Packet> = "1" message repeated, }
    Packet {
        time_ns: Option<u64> = "8" uint64 optional,
        sequence: u32 = "10" uint32,
        event: Option<Event> = "11" message optional,
        interned: Option<Interned> = "12" message optional,
        flags: u32 = "13" uint32,
        defaults: Option<Defaults> = "59" message optional,
        track: Option<Track> = "60" message optional,
        sample: Option<Sample> = "66" message optional,
    }
    Defaults { samples: Option<SampleDefaults> = "12" message optional, }
    SampleDefaults { timebase: Option<Timebase> = "1" message optional, }
    Timebase { name: String = "10" string, }
    Track {
        id: u64 = "1" uint64,
        name: String = "2" string,
        process: Option<Process> = "3" message optional,
        thread: Option<Thread> = "4" message optional,
        parent: u64 = "5" uint64,
        counter: Option<Counter> = "8" message optional,
    }
    Process { pid: u32 = "1" uint32, name: String = "6" string, }
    Thread { pid: u32 = "1" uint32, tid: u32 = "2" uint32, name: String = "5" string, }
    Counter { unit: String = "6" string, }
    Event {
        notes: Vec<Note> = "4" message repeated,
        kind: u32 = "9" uint32,
        track: u64 = "11" uint64,
        name: String = "23" string,
        value: Option<f64> = "44" double optional,
    }
    Note { number: Option<u64> = "3" uint64 optional, text: Option<String> = "6" string optional, name: String = "10" string, }
    Interned {
        function_names: Vec<Text> = "5" message repeated,
        frames: Vec<Frame> = "6" message repeated,
        stacks: Vec<Stack> = "7" message repeated,
        module_names: Vec<Text> = "17" message repeated,
        modules: Vec<Module> = "19" message repeated,
    }
    Text { id: u32 = "1" uint32, text: String = "2" string, }
    Module { id: u32 = "1" uint32, name: u32 = "7" uint32, }
    Frame { id: u32 = "1" uint32, name: u32 = "2" uint32, module: u32 = "3" uint32, offset: u32 = "4" uint32, }
    Sample {
        cpu: Option<u32> = "1" uint32 optional,
        pid: u32 = "2" uint32,
        tid: u32 = "3" uint32,
        stack: u32 = "4" uint32,
        timebase_count: u64 = "6" uint64,
    }
}

#[derive(Clone, prost::Message)]
pub struct Stack {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// Outermost first.
    #[prost(uint32, repeated, packed = "false", tag = "2")]
    pub frames: Vec<u32>,
}
