//! Which fields samples must contain so that a filter can be evaluated on them.

use recorder_common::field::Field;

use super::predicate::{Predicate, Subject};
use super::{Clause, Filter};
use crate::format::attr::{Attr, SampleType};

/// What one test needs of a sample.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub term: &'static str,
    /// The `sample_type` bits, of which any one is enough. Empty if every sample has the value, and
    /// `None` if no sample can have it.
    pub bits: Option<SampleType>,
    /// The `record` flag that adds the field, for messages.
    pub record_flag: &'static str,
}

fn of_field(field: Field) -> (Option<SampleType>, &'static str) {
    let (bits, flag) = match field {
        Field::Ip => (SampleType::IP, "the default fields"),
        Field::Pid | Field::Tid => (SampleType::TID, "the default fields"),
        Field::Id => (SampleType::IDENTIFIER | SampleType::ID, "--sample-identifier"),
        Field::Cpu => (SampleType::CPU, "--sample-cpu"),
        Field::Time => (SampleType::TIME, "-T"),
        Field::Addr => (SampleType::ADDR, "-d"),
        Field::DataSource => (SampleType::DATA_SRC, "-d"),
        Field::PhysAddr => (SampleType::PHYS_ADDR, "--phys-data"),
        Field::Transaction => (SampleType::TRANSACTION, "--transaction"),
        Field::Weight => (SampleType::WEIGHT | SampleType::WEIGHT_STRUCT, "-W"),
        Field::WeightParts => (SampleType::WEIGHT_STRUCT, "-W"),
        Field::CodePageSize => (SampleType::CODE_PAGE_SIZE, "--code-page-size"),
        Field::DataPageSize => (SampleType::DATA_PAGE_SIZE, "--data-page-size"),
        Field::Cgroup => (SampleType::CGROUP, "--all-cgroups"),
        Field::Uid | Field::Gid => return (None, ""),
        // A fixed period is in the attr, and asking for it in samples can change the rate.
        _ => (SampleType::empty(), ""),
    };
    (Some(bits), flag)
}

/// Whether the samples of an event contain a field.
pub fn is_recorded(field: Field, attr: &Attr) -> bool {
    of_field(field).0.is_some_and(|bits| bits.is_empty() || attr.samples(bits))
}

impl Clause {
    pub fn needs(&self) -> impl Iterator<Item = Need> {
        let of_terms = self.terms().map(|term| (term.names[0], of_field(term.field)));
        let of_facts = self.facts().map(|(_, predicate)| match predicate {
            Predicate::Name(Subject::Stack, _) => ("stack", (Some(SampleType::CALLCHAIN), "-g")),
            Predicate::Name(Subject::Comm, _) => ("comm", of_field(Field::Tid)),
            Predicate::Name(..) => ("ip", of_field(Field::Ip)),
            Predicate::Cgroup { .. } => ("cgroup", of_field(Field::Cgroup)),
            // A filter that names a label is compiled only if the recording has it.
            Predicate::Label(_) => ("label", (Some(SampleType::empty()), "--label")),
            Predicate::Field(..) => ("raw data", (Some(SampleType::RAW), "perf's -R")),
        });
        of_terms.chain(of_facts).map(|(term, (bits, record_flag))| Need { term, bits, record_flag })
    }

    /// Whether the clause has a term that samples never contain, so that only the kernel can test
    /// it.
    pub fn needs_kernel(&self) -> bool {
        self.needs().any(|need| need.bits.is_none())
    }
}

impl Filter {
    pub fn needs(&self) -> impl Iterator<Item = Need> {
        self.clauses.iter().flat_map(Clause::needs)
    }
}
