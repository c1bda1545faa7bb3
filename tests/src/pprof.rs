//! A parser for pprof profiles.

use std::collections::BTreeMap;
use std::io::Read;

use prost::Message;

#[derive(Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    /// Pairs of a function's id and the string index of its name.
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Pair>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub start_ns: u64,
    #[prost(uint64, tag = "10")]
    pub duration_ns: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<Pair>,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    /// The size of the uncompressed profile. This field is not part of the pprof format.
    #[prost(uint64, tag = "1000")]
    pub bytes: u64,
}

/// Stands in for any message of which only the first two integer fields are needed.
#[derive(Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    /// Pairs of a function id and a line number.
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Pair>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stack {
    /// The function names, outermost first.
    pub functions: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub samples: u64,
}

impl Profile {
    /// Parses a gzipped profile, and checks that its ids count up from 1, as Parca requires.
    #[track_caller]
    pub fn parse(compressed: &[u8]) -> Self {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(compressed).read_to_end(&mut bytes).unwrap();
        let profile = Self::decode(&bytes[..]).unwrap();
        assert!(profile.locations.iter().zip(1..).all(|(location, id)| location.id == id));
        assert!(profile.functions.iter().zip(1..).all(|(function, id)| function.0 == id));
        Self { bytes: bytes.len() as u64, ..profile }
    }

    fn text(&self, index: u64) -> String {
        self.strings[index as usize].clone()
    }

    /// Returns the sample types followed by the period type, each as a name and a unit.
    pub fn types(&self) -> Vec<[String; 2]> {
        let types = self.sample_types.iter().chain(&self.period_type);
        types.map(|it| [self.text(it.0), self.text(it.1)]).collect()
    }

    pub fn comments(&self) -> Vec<String> {
        self.comments.iter().map(|&index| self.text(index)).collect()
    }

    pub fn stacks(&self) -> Vec<Stack> {
        let function = |&location: &u64| {
            let function = self.locations[location as usize - 1].lines[0].0;
            self.text(self.functions[function as usize - 1].1)
        };
        let stack = |sample: &Sample| Stack {
            functions: sample.locations.iter().rev().map(function).collect(),
            labels: sample.labels.iter().map(|it| (self.text(it.0), self.text(it.1))).collect(),
            samples: sample.values[0],
        };
        self.samples.iter().map(stack).collect()
    }

    /// Makes the value of this index the one that the other methods count.
    #[must_use]
    pub fn with_value(mut self, index: usize) -> Self {
        self.samples.iter_mut().for_each(|sample| sample.values.swap(0, index));
        self
    }

    pub fn total(&self) -> u64 {
        self.samples.iter().map(|sample| sample.values[0]).sum()
    }

    /// Counts the samples whose stacks contain these functions, outermost first. Other frames may
    /// lie between them.
    pub fn under(&self, functions: &[&str]) -> u64 {
        let has_all = |stack: &Stack| {
            let mut rest = stack.functions.iter();
            functions.iter().all(|wanted| rest.any(|function| function == wanted))
        };
        self.stacks().into_iter().filter(has_all).map(|stack| stack.samples).sum()
    }
}
