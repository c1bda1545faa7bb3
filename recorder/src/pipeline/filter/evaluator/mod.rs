//! Evaluates one filter on samples in userspace.
//!
//! The logic is three-valued. A value that cannot be found out stays unknown, and a sample is
//! undecided only if its verdict depends on such a value.
//!
//! Each test on a name is one bit, a fact. The facts of each thread name and of each range of a
//! binary are computed once and cached.

mod stack;

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use recorder_common::field::{Facts, Field, Values};
use recorder_common::program::{self, Program};

use super::code::flatten;
use super::code::{CodeTests, Ranges, facts_at};
use super::unnamed::EvalLoop;
use crate::filter::predicate::{Predicate, Subject};
use crate::filter::{Filter, is_recorded};
use crate::format::interpreted::{is_interpreted, is_missing};
use crate::format::note::UndecidedCause;
use crate::format::record::Mode;
use crate::format::sample::{Details, Sample};
use crate::machine::{CommId, Mapping, ThreadView};
use crate::symbols::{DsoId, Origin, Place, Symbols};

/// The size at which `by_embedded_place` is emptied.
const MAX_EMBEDDED_PLACES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    Drop,
    Undecided(UndecidedCause),
}

impl Verdict {
    /// The verdict of two tests that must both hold.
    pub fn and(self, other: Self) -> Self {
        if self == Self::Keep || other == Self::Drop { other } else { self }
    }
}

/// Where in one binary each of a filter's tests holds.
pub struct BinaryFacts {
    pub ranges: Ranges,
    /// See [`super::unnamed`].
    eval_loops: Vec<EvalLoop>,
    /// The tests that hold somewhere in the binary.
    anywhere: Facts,
    /// The facts apply from this time on. An earlier sample may have been in another version of the
    /// file.
    valid_from: u64,
    is_jit: bool,
}

impl BinaryFacts {
    pub fn has_eval_loop(&self) -> bool {
        !self.eval_loops.is_empty()
    }

    /// The ranges for the kernel. In an eval loop, these `stack` tests may hold too.
    pub fn ranges_for_kernel(&self, stack_facts: Facts) -> Cow<'_, Ranges> {
        if self.eval_loops.is_empty() {
            return Cow::Borrowed(&self.ranges);
        }
        let ends = self.ranges.iter().skip(1).map(|it| it.0).chain([u64::MAX]);
        let own = self.ranges.iter().zip(ends).map(|(&(start, facts), end)| (start..end, facts));
        let loops =
            self.eval_loops.iter().map(|it| (it.offsets.clone(), stack_facts | Facts::UNSURE));
        Cow::Owned(flatten(Facts::NONE, own.chain(loops).collect()))
    }
}

pub struct Evaluator {
    pub filter: Arc<Filter>,
    program: Box<Program>,
    fields: Vec<Field>,
    /// The facts that come from a sample's details: its cgroup, labels and tracepoint fields.
    detail_facts: Vec<(u8, Predicate)>,
    needs_details: bool,
    comm_facts: Facts,
    dso_facts: Facts,
    sym_facts: Facts,
    pub stack_facts: Facts,
    pub code: CodeTests,
    pub(super) by_comm: HashMap<CommId, Facts>,
    /// The facts of each binary that a sample fell in and that could be read.
    pub by_dso: HashMap<DsoId, BinaryFacts>,
    /// The facts of places whose symbols are embedded in the recording.
    by_embedded_place: HashMap<Place, Facts>,
    /// The tests whose pattern has matched some name in the recording.
    pub(super) matched_names: Facts,
    /// Those that have matched the name of an interpreted function, and of one of the kernel's.
    matched_interpreted: Facts,
    matched_in_kernel: Facts,
    /// Those that have matched an embedded name in each binary.
    pub(super) matched_embedded: HashMap<DsoId, Facts>,
    /// Set for a sample that the kernel kept while it knew the path of the sample's cgroup. The
    /// kernel has then decided the clauses that also test a field which samples lack, such as
    /// `uid`.
    pub kernel_knew_cgroup: bool,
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

/// A field's value in a sample. `None` if the sample does not record the field.
fn value(field: Field, sample: &Sample, details: &Details) -> Option<u64> {
    if !is_recorded(field, sample.attr) {
        return None;
    }
    Some(match field {
        Field::Ip => sample.ip,
        Field::Pid => (sample.pid.0 as u32).into(),
        Field::Tid => (sample.tid.0 as u32).into(),
        Field::Id => sample.id,
        Field::Cpu => sample.cpu?.into(),
        Field::Time => sample.time,
        // The kernel tests a wait before it is given a weight.
        Field::Period if sample.is_weighted() => details.weight,
        Field::Period => sample.period,
        Field::Addr => sample.addr,
        Field::Mode => sample.mode() as u64,
        Field::Wait => sample.off_cpu_state().map_or(0, |_| details.weight),
        Field::State => sample.state() as u64,
        Field::Size => sample.block_size(),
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

impl Evaluator {
    pub fn new(filter: Arc<Filter>) -> Self {
        let mut fields: Vec<_> = filter.terms().map(|term| term.field).collect();
        fields.sort_by_key(|&field| field as u8);
        fields.dedup();
        let detail_facts =
            filter.facts().filter(|(_, predicate)| !matches!(predicate, Predicate::Name(..)));
        let detail_facts: Vec<_> =
            detail_facts.map(|(number, predicate)| (number, predicate.clone())).collect();
        let is_detail = |&field: &Field| {
            field == Field::Wait
                || (Field::PhysAddr as u8..=Field::Cgroup as u8).contains(&(field as u8))
        };
        Self {
            program: filter.program(),
            needs_details: !detail_facts.is_empty() || fields.iter().any(is_detail),
            fields,
            detail_facts,
            comm_facts: filter.facts_about(&[Subject::Comm]),
            dso_facts: filter.facts_about(&[Subject::Dso]),
            sym_facts: filter.facts_about(&[Subject::Sym]),
            stack_facts: filter.facts_about(&[Subject::Stack]),
            code: CodeTests::new(&filter),
            by_comm: HashMap::default(),
            by_dso: HashMap::default(),
            by_embedded_place: HashMap::default(),
            matched_names: Facts::NONE,
            matched_interpreted: Facts::NONE,
            matched_in_kernel: Facts::NONE,
            matched_embedded: HashMap::default(),
            kernel_knew_cgroup: false,
            values: Values::default(),
            filter,
        }
    }

    /// Whether the filter leaves the bit of [`Facts::UNSURE`] free.
    pub fn can_mark_unsure(&self) -> bool {
        ((self.dso_facts | self.sym_facts) & Facts::UNSURE).is_empty()
    }

    pub fn tests_comms(&self) -> bool {
        !self.comm_facts.is_empty()
    }

    pub fn tests_stacks(&self) -> bool {
        !self.stack_facts.is_empty()
    }

    fn facts_where(&self, holds: impl Fn(&Predicate) -> bool) -> Facts {
        let holding = self.filter.facts().filter(|(_, predicate)| holds(predicate));
        holding.fold(Facts::NONE, |all, (number, _)| all | Facts::only(number))
    }

    pub fn facts_of_comm(&self, name: &[u8]) -> Facts {
        self.facts_where(
            |test| matches!(test, Predicate::Name(Subject::Comm, pattern) if pattern.matches(name)),
        )
    }

    pub fn facts_of_cgroup(&self, own: &[u8]) -> Facts {
        self.facts_where(|test| matches!(test, Predicate::Cgroup { path, subtree } if cgroup_matches(own, path, *subtree)))
    }

    /// The facts of a binary, which is read on first use, after a call to `before_reading`. `None`
    /// if the binary cannot be read at present. That failure is not cached.
    pub fn binary_facts(
        &mut self,
        symbols: &Symbols,
        dso: DsoId,
        before_reading: impl FnOnce(),
    ) -> Option<&BinaryFacts> {
        match self.by_dso.entry(dso) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(new) => {
                before_reading();
                let (ranges, eval_loops) = self.code.ranges(symbols, dso).ok()?;
                let anywhere = ranges.iter().fold(Facts::NONE, |all, &(_, facts)| all | facts);
                self.matched_names = self.matched_names | anywhere;
                let valid_from =
                    if self.code.needs_symbols() { symbols.dso(dso).valid_from() } else { 0 };
                let origin = symbols.dso(dso).description.origin;
                if matches!(origin, Origin::Kernel | Origin::Module { .. }) {
                    self.matched_in_kernel = self.matched_in_kernel | anywhere;
                }
                let is_jit = matches!(origin, Origin::Jit(_));
                Some(new.insert(BinaryFacts { ranges, eval_loops, anywhere, valid_from, is_jit }))
            }
        }
    }

    /// Gives a sample its verdict. For a stack that is cut, `unexplored` may list every word that
    /// can be the address of a missing caller.
    pub fn evaluate(
        &mut self,
        sample: &Sample,
        thread: &ThreadView,
        unexplored: Option<&[u64]>,
    ) -> Verdict {
        self.values.forget();
        let needs_details = self.needs_details || sample.is_weighted();
        let details = if needs_details { sample.details() } else { Some(Details::default()) };
        let Some(details) = details else { return Verdict::Undecided(UndecidedCause::LostRecords) };
        let causes = [
            self.learn_fields(sample, &details, thread),
            self.learn_comm(sample, thread),
            self.learn_code(sample, thread),
            self.learn_stack(sample, thread, unexplored),
        ];
        let verdict = if sample.is_unfinished() {
            self.program.evaluate_growing(Field::Wait, &self.values)
        } else {
            Some(self.program.evaluate(&self.values))
        };
        let Some(verdict) = verdict else { return Verdict::Undecided(UndecidedCause::OpenWait) };
        match (verdict, causes.into_iter().find_map(Result::err)) {
            (program::Verdict::Keep, _) => Verdict::Keep,
            (program::Verdict::Drop, _) => Verdict::Drop,
            (program::Verdict::Undecided, None) if self.kernel_knew_cgroup => Verdict::Keep,
            (program::Verdict::Undecided, cause) => {
                Verdict::Undecided(cause.unwrap_or(UndecidedCause::LostRecords))
            }
        }
    }

    /// Sets the sample's numeric fields, and the results of the `cgroup` and tracepoint tests.
    ///
    /// Like the other `learn_` methods, it stores what it finds in `self.values`, and returns the
    /// cause if something stays unknown.
    fn learn_fields(
        &mut self,
        sample: &Sample,
        details: &Details,
        thread: &ThreadView,
    ) -> Result<(), UndecidedCause> {
        for &field in &self.fields {
            if let Some(value) = value(field, sample, details) {
                self.values.set(field, value);
            }
        }
        let mut outcome = Ok(());
        for (number, predicate) in &self.detail_facts {
            let holds = match predicate {
                Predicate::Cgroup { path, subtree } => {
                    let own = thread.machine.cgroups.path(details.cgroup);
                    own.map(|own| cgroup_matches(own, path, *subtree))
                }
                Predicate::Field(field, test) => {
                    field.value(details.raw).map(|value| test.holds(value))
                }
                Predicate::Label(test) => {
                    test.holds(test.selector.value_in(sample.labels().unwrap_or_default()))
                }
                Predicate::Name(..) => None,
            };
            match holds {
                Some(holds) => self.values.learn_one(*number, holds),
                None if matches!(predicate, Predicate::Label(_)) => {
                    outcome = Err(UndecidedCause::UnknownLabel);
                }
                None => outcome = Err(UndecidedCause::LostRecords),
            }
        }
        outcome
    }

    fn learn_comm(&mut self, sample: &Sample, thread: &ThreadView) -> Result<(), UndecidedCause> {
        if self.comm_facts.is_empty() {
            return Ok(());
        }
        // Tasks outside our pid namespace have the id of the idle task, which has no user space.
        let is_foreign = sample.pid.0 == 0 && sample.mode() == Mode::User;
        if !thread.is_named || is_foreign || thread.is_stale() {
            return Err(UndecidedCause::LostRecords);
        }
        let facts = self.by_comm.get(&thread.comm).copied().unwrap_or_else(|| {
            let facts = self.facts_of_comm(thread.machine.comm(thread.comm));
            self.by_comm.insert(thread.comm, facts);
            facts
        });
        self.values.learn(self.comm_facts, facts);
        Ok(())
    }

    /// Sets the results of the `dso` and `sym` tests.
    fn learn_code(&mut self, sample: &Sample, thread: &ThreadView) -> Result<(), UndecidedCause> {
        let both = self.dso_facts | self.sym_facts;
        let symbols = &thread.machine.symbols;
        if both.is_empty() {
            return Ok(());
        }
        let mapping = code_mapping(thread, sample.mode(), sample.ip)?;
        let mut found = self.facts_at(thread, mapping, sample.mode(), sample.ip, sample.time);
        let own = thread.named_ip(sample);
        if let Some(mapping) = mapping.filter(|_| own != sample.ip) {
            let of_dso = self.code.facts_of_dso(symbols.dso(mapping.dso));
            let named = self.facts_at(
                thread,
                thread.mapping(Mode::User, own),
                Mode::User,
                own,
                sample.time,
            );
            found = if is_missing(own) {
                Err(UndecidedCause::UnnamedCode)
            } else {
                named.map(|it| it & self.sym_facts | of_dso)
            };
        }
        let of_dso =
            || self.code.facts_of_dso(symbols.dso(mapping.map_or(DsoId::UNKNOWN, |it| it.dso)));
        match (found, mapping) {
            // Code that runs is always mapped, so a record is missing. Only a test that matches
            // `[unknown]` can be decided.
            (Ok(_), None) if sample.mode() == Mode::User => {
                let facts = of_dso();
                self.values.learn(facts, facts);
                return Err(UndecidedCause::LostRecords);
            }
            (Ok(facts), _) => self.values.learn(both, facts),
            (Err(_), Some(_)) => self.values.learn(self.dso_facts, of_dso()),
            (Err(_), None) => {}
        }
        found.map(drop)
    }

    /// The `dso`, `sym` and `stack` tests that hold at an address.
    fn facts_at(
        &mut self,
        thread: &ThreadView,
        mapping: Option<&Mapping>,
        mode: Mode,
        address: u64,
        time: u64,
    ) -> Result<Facts, UndecidedCause> {
        if mode == Mode::Kernel && mapping.is_none() && !thread.machine.knows_kernel() {
            return Err(UndecidedCause::UnreadableBinary);
        }
        let dso = mapping.map_or(DsoId::UNKNOWN, |mapping| mapping.dso);
        let offer_way = || {
            if mode == Mode::User
                && let Some(mapping) = mapping
            {
                thread.note_binary_reachable(mapping);
            }
        };
        let symbols = &thread.machine.symbols;
        let offset = mapping.map_or(address, |it| it.place(address).offset);
        if (symbols.embeds_any_names() || is_interpreted(address))
            && let Some(facts) = self.embedded_facts(symbols, Place { dso, offset })
        {
            return Ok(facts);
        }
        let code =
            self.binary_facts(symbols, dso, offer_way).filter(|code| time >= code.valid_from);
        let code = code.ok_or(UndecidedCause::UnreadableBinary)?;
        let facts = facts_at(&code.ranges, offset);
        let is_jit = code.is_jit;
        // JIT code without a symbol may get one later. But if a test matches already, then it is a
        // test for code without a symbol, and is decided.
        let may_match_later = is_jit && (facts & (self.sym_facts | self.stack_facts)).is_empty();
        if may_match_later
            && self.code.needs_symbols()
            && symbols.awaits_name(Place { dso, offset })
        {
            return Err(UndecidedCause::UnnamedCode);
        }
        Ok(facts)
    }

    /// The facts of a place by the symbols embedded in the recording. If the binary can be read, it
    /// adds its inlined functions. A JIT map is not used: it can add nothing, and may belong to
    /// another process.
    fn embedded_facts(&mut self, symbols: &Symbols, place: Place) -> Option<Facts> {
        if let Some(&known) = self.by_embedded_place.get(&place) {
            return Some(known);
        }
        let is_jit = matches!(symbols.dso(place.dso).description.origin, Origin::Jit(_));
        let code = self.binary_facts(symbols, place.dso, || {});
        let in_binary =
            if is_jit { None } else { code.map(|code| facts_at(&code.ranges, place.offset)) };
        let facts = self.code.embedded_facts(symbols, place, in_binary)?;
        if self.by_embedded_place.len() == MAX_EMBEDDED_PLACES {
            self.by_embedded_place.clear();
        }
        self.by_embedded_place.insert(place, facts);
        self.matched_names = self.matched_names | facts;
        let matched = match symbols.dso(place.dso).description.origin {
            Origin::Interpreted(_) => &mut self.matched_interpreted,
            Origin::Kernel | Origin::Module { .. } => &mut self.matched_in_kernel,
            _ => self.matched_embedded.entry(place.dso).or_default(),
        };
        *matched = *matched | facts;
        Some(facts)
    }

    /// The binaries whose embedded symbols were used, as far as the cache still has them.
    pub(super) fn embedded_dsos(&self) -> impl Iterator<Item = DsoId> {
        self.by_embedded_place.keys().map(|place| place.dso)
    }
}

/// The mapping of the code at an address. User mappings that are not executable are ignored, as
/// they are in the tables of the kernel's filter.
fn code_mapping<'a>(
    thread: &'a ThreadView,
    mode: Mode,
    address: u64,
) -> Result<Option<&'a Mapping>, UndecidedCause> {
    if mode == Mode::User && thread.is_stale() {
        return Err(UndecidedCause::LostRecords);
    }
    Ok(thread
        .mapping(mode, address)
        .filter(|mapping| mode != Mode::User || mapping.is_executable()))
}
