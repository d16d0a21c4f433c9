//! pprof's `profile.proto`.

messages! {
    Profile {
        sample_types: Vec<ValueType> = "1" message repeated,
        samples: Vec<Sample> = "2" message repeated,
        mappings: Vec<Mapping> = "3" message repeated,
        locations: Vec<Location> = "4" message repeated,
        functions: Vec<Function> = "5" message repeated,
        strings: Vec<String> = "6" string repeated,
        time_ns: u64 = "9" uint64,
        duration_ns: u64 = "10" uint64,
        comments: Vec<u32> = "13" uint32 repeated,
    }
    ValueType { name: u32 = "1" uint32, unit: u32 = "2" uint32, }
    Sample {
        locations: Vec<u32> = "1" uint32 repeated,
        values: Vec<u64> = "2" uint64 repeated,
        labels: Vec<Label> = "3" message repeated,
    }
    Label { key: u32 = "1" uint32, text: u32 = "2" uint32, }
    // `has_functions` keeps pprof from looking for the binary.
    Mapping { id: u32 = "1" uint32, file: u32 = "5" uint32, has_functions: bool = "7" bool, }
    // Its lines are innermost first.
    Location { id: u32 = "1" uint32, mapping: u32 = "2" uint32, lines: Vec<Line> = "4" message repeated, }
    Function { id: u32 = "1" uint32, name: u32 = "2" uint32, file: u32 = "4" uint32, }
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub function: u32,
    #[prost(uint32, tag = "2")]
    pub line: u32,
}
