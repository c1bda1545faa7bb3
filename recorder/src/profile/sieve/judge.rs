//! Evaluates one filter on recorded samples.

use std::sync::Arc;

use foldhash::HashMap;
use recorder_common::field::{Facts, Field, Values};
use recorder_common::program::{Program, Verdict};

use super::code::{CodeTests, Ranges, facts_at};
use crate::filter::Filter;
use crate::filter::predicate::{Predicate, Subject};
use crate::format::sample::{Details, Sample};
use crate::profile::frames::chain;
use crate::profile::machine::{CommId, ThreadView};
use crate::symbols::{DsoId, Place, Symbols};

pub struct Judge {
    pub filter: Arc<Filter>,
    program: Box<Program>,
    fields: Vec<Field>,
    /// The facts that come from a sample's details: its cgroup and its tracepoint fields.
    detail_facts: Vec<(u8, Predicate)>,
    needs_details: bool,
    comm_facts: Facts,
    code_facts: Facts,
    stack_facts: Facts,
    pub code: CodeTests,
    by_comm: HashMap<CommId, Facts>,
    /// For the binaries that samples fell in.
    pub by_dso: HashMap<DsoId, Ranges>,
    values: Values,
}

/// Whether the cgroup at `path` is the one at `wanted`, or with `subtree` under it.
pub fn cgroup_matches(path: &[u8], wanted: &str, subtree: bool) -> bool {
    match path.strip_prefix(wanted.trim_end_matches('/').as_bytes()) {
        Some(b"" | b"/") => true,
        Some([b'/', ..]) => subtree,
        _ => false,
    }
}

/// A field's value in a sample. `None` for those that samples do not record.
fn value(field: Field, sample: &Sample, details: &Details) -> Option<u64> {
    Some(match field {
        Field::Ip => sample.ip,
        Field::Pid => (sample.pid.0 as u32).into(),
        Field::Tid => (sample.tid.0 as u32).into(),
        Field::Id => sample.id,
        Field::Cpu => sample.cpu?.into(),
        Field::Time => sample.time,
        Field::Period => sample.period,
        Field::Addr => sample.addr,
        Field::Mode => sample.mode() as u64,
        Field::PhysAddr => details.phys_addr,
        Field::Transaction => details.transaction,
        Field::Weight => details.weight,
        Field::WeightParts => details.weight_parts,
        Field::DataSource => details.data_source,
        Field::CodePageSize => details.code_page_size,
        Field::DataPageSize => details.data_page_size,
        Field::Cgroup => details.cgroup,
        _ => return None,
    })
}

impl Judge {
    pub fn new(filter: Arc<Filter>) -> Self {
        let mut fields: Vec<_> = filter.terms().map(|term| term.field).collect();
        fields.sort_by_key(|&field| field as u8);
        fields.dedup();
        let detail_facts =
            filter.facts().filter(|(_, predicate)| !matches!(predicate, Predicate::Name(..)));
        let detail_facts: Vec<_> =
            detail_facts.map(|(number, predicate)| (number, predicate.clone())).collect();
        let is_detail =
            |field: &Field| (Field::PhysAddr as u8..=Field::Cgroup as u8).contains(&(*field as u8));
        Self {
            program: filter.program(),
            needs_details: !detail_facts.is_empty() || fields.iter().any(is_detail),
            fields,
            detail_facts,
            comm_facts: filter.facts_about(&[Subject::Comm]),
            code_facts: filter.facts_about(&[Subject::Dso, Subject::Sym]),
            stack_facts: filter.facts_about(&[Subject::Stack]),
            code: CodeTests::new(&filter),
            by_comm: HashMap::default(),
            by_dso: HashMap::default(),
            values: Values::default(),
            filter,
        }
    }

    pub fn tests_stacks(&self) -> bool {
        !self.stack_facts.is_empty()
    }

    pub fn facts_of_comm(&self, name: &[u8]) -> Facts {
        let matching = self.filter.facts().filter(|(_, predicate)| matches!(predicate, Predicate::Name(Subject::Comm, pattern) if pattern.matches(name)));
        matching.fold(Facts::NONE, |all, (number, _)| all | Facts::only(number))
    }

    pub fn ranges(&mut self, symbols: &Symbols, dso: DsoId) -> &Ranges {
        self.by_dso.entry(dso).or_insert_with(|| self.code.ranges(symbols, dso))
    }

    fn facts_at(&mut self, thread: &ThreadView, place: Place) -> Facts {
        facts_at(self.ranges(&thread.machine.symbols, place.dso), place.offset)
    }

    pub fn verdict(
        &mut self,
        sample: &Sample,
        thread: &ThreadView,
        cgroups: &HashMap<u64, Vec<u8>>,
    ) -> Verdict {
        self.values.forget();
        let details = if self.needs_details { sample.details() } else { Some(Details::default()) };
        let Some(details) = details else { return Verdict::Undecided };
        for &field in &self.fields {
            value(field, sample, &details)
                .into_iter()
                .for_each(|value| self.values.set(field, value));
        }
        for (number, predicate) in &self.detail_facts {
            let holds = match predicate {
                Predicate::Cgroup { path, subtree } => {
                    cgroups.get(&details.cgroup).map(|own| cgroup_matches(own, path, *subtree))
                }
                Predicate::Field(field, test) => {
                    field.value(details.raw).map(|value| test.holds(value))
                }
                Predicate::Name(..) => None,
            };
            holds.into_iter().for_each(|holds| self.values.learn_one(*number, holds));
        }
        if !self.comm_facts.is_empty() {
            let facts = self
                .by_comm
                .get(&thread.comm)
                .copied()
                .unwrap_or_else(|| self.facts_of_comm(thread.machine.comm(thread.comm)));
            self.by_comm.insert(thread.comm, facts);
            self.values.learn(self.comm_facts, facts);
        }
        if !(self.code_facts | self.stack_facts).is_empty() {
            let mut facts = self.facts_at(thread, thread.locate(sample.mode(), sample.ip));
            self.values.learn(self.code_facts, facts);
            if !self.stack_facts.is_empty() {
                chain(sample).for_each(|(mode, address)| {
                    facts = facts | self.facts_at(thread, thread.locate(mode, address));
                });
                self.values.learn(self.stack_facts, facts);
            }
        }
        self.program.evaluate(&self.values)
    }
}
