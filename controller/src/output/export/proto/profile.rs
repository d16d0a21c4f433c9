//! The messages of pprof's `profile.proto`. Every name, unit, key, text, file and comment is an index into
//! [`Profile::strings`].

#[derive(Clone, prost::Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    pub sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    pub locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    pub functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub time_ns: u64,
    #[prost(uint64, tag = "10")]
    pub duration_ns: u64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<ValueType>,
    /// This is 0 if the samples stand for different amounts.
    #[prost(uint64, tag = "12")]
    pub period: u64,
    #[prost(uint32, repeated, tag = "13")]
    pub comments: Vec<u32>,
}

#[derive(Clone, prost::Message)]
pub struct ValueType {
    #[prost(uint32, tag = "1")]
    pub name: u32,
    #[prost(uint32, tag = "2")]
    pub unit: u32,
}

#[derive(Clone, prost::Message)]
pub struct Sample {
    /// The ids of the locations, innermost first.
    #[prost(uint32, repeated, tag = "1")]
    pub locations: Vec<u32>,
    /// A value for each of [`Profile::sample_types`].
    #[prost(uint64, repeated, tag = "2")]
    pub values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    pub labels: Vec<Label>,
}

#[derive(Clone, prost::Message)]
pub struct Label {
    #[prost(uint32, tag = "1")]
    pub key: u32,
    #[prost(uint32, tag = "2")]
    pub text: u32,
}

#[derive(Clone, prost::Message)]
pub struct Mapping {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// The end of the mapping, which begins at 0 so that an address is an offset in the file.
    #[prost(uint64, tag = "3")]
    pub limit: u64,
    #[prost(uint32, tag = "5")]
    pub file: u32,
    #[prost(uint32, tag = "6")]
    pub build_id: u32,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

#[derive(Clone, prost::Message)]
pub struct Location {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub mapping: u32,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    /// A line for each function at this address, innermost first.
    #[prost(message, repeated, tag = "4")]
    pub lines: Vec<Line>,
}

#[derive(Clone, prost::Message)]
pub struct Function {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub name: u32,
    #[prost(uint32, tag = "4")]
    pub file: u32,
    #[prost(uint32, tag = "5")]
    pub first_line: u32,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub function: u32,
    #[prost(uint32, tag = "2")]
    pub line: u32,
}
