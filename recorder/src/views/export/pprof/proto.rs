//! The messages of `profile.proto`, with only the fields that are written. Texts are indexes into
//! `strings`.

macro_rules! messages {
    ($($name:ident { $($tag:literal $field:ident: $type:ty = ($($kind:tt)*),)* })*) => {$(
        #[derive(prost::Message)]
        pub struct $name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    Profile {
        "1" sample_types: Vec<ValueType> = (message, repeated),
        "2" samples: Vec<Sample> = (message, repeated),
        "3" mappings: Vec<Mapping> = (message, repeated),
        "4" locations: Vec<Location> = (message, repeated),
        "5" functions: Vec<Function> = (message, repeated),
        "6" strings: Vec<String> = (string, repeated),
        "9" start_ns: u64 = (uint64),
        "10" duration_ns: u64 = (uint64),
        "11" period_type: Option<ValueType> = (message, optional),
        "12" period: u64 = (uint64),
        "13" comments: Vec<u64> = (uint64, repeated),
        "14" default_sample_type: u64 = (uint64),
    }
    ValueType { "1" kind: u64 = (uint64), "2" unit: u64 = (uint64), }
    Sample {
        "1" locations: Vec<u64> = (uint64, repeated),
        "2" values: Vec<u64> = (uint64, repeated),
        "3" labels: Vec<Label> = (message, repeated),
    }
    Label { "1" key: u64 = (uint64), "2" text: u64 = (uint64), }
    Mapping {
        "1" id: u64 = (uint64),
        "3" limit: u64 = (uint64),
        "5" path: u64 = (uint64),
        "6" build_id: u64 = (uint64),
        "7" has_functions: bool = (bool),
        "8" has_files: bool = (bool),
        "9" has_lines: bool = (bool),
    }
    Location {
        "1" id: u64 = (uint64),
        "2" mapping: u64 = (uint64),
        "3" address: u64 = (uint64),
        "4" lines: Vec<Line> = (message, repeated),
    }
    Line { "1" function: u64 = (uint64), "2" line: u64 = (uint64), }
    Function { "1" id: u64 = (uint64), "2" name: u64 = (uint64), "4" file: u64 = (uint64), "5" start_line: u64 = (uint64), }
}
