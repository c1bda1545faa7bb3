//! Finishes the labels of samples and calls on their way into the pipeline, so that no raw entry gets
//! any further. See `recorder_common::labels`.

mod raw;

use std::sync::Arc;

use bytes::BytesMut;
use recorder_common::labels::fold::State;
use recorder_common::labels::{MAX_LABELS, MAX_LIST_BYTES, Origin, kind};

use self::raw::RawEntries;
use crate::format::attr::{Attr, SampleType};
use crate::format::calls::CallsOfValue;
use crate::format::labels::{Entry, Selector, Value};
use crate::format::note::Note;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::tracing::{FieldValue, TraceField};
use crate::host::privileges::remedy;
use crate::label::Form;
use crate::label::arguments::recorded_field;
use crate::label::text::finished_text;
use crate::machine::{Machine, ThreadView};
use crate::plan::{LabelPlan, Plan, PlannedEvent};

/// The share of samples in which a label may be unknown without a warning.
const MUCH_UNKNOWN: f64 = 0.05;
/// So may this many samples, which the start of a process can account for.
const FEW_UNKNOWN: u64 = 50;

/// An event whose labels are the fields of its tracepoint.
struct TracepointLabels {
    /// The layout of its samples once they have labels.
    attr: Attr,
    fields: Vec<(TraceField, Form)>,
}

pub struct LabelFinisher {
    plan: Arc<LabelPlan>,
    /// For each event.
    tracepoints: Vec<Option<TracepointLabels>>,
    raw: RawEntries,
    /// Reused buffers.
    list: Vec<u8>,
    record: BytesMut,
    /// The notes that wait for their processes' mappings: those of this round, and of the one before.
    held: [BytesMut; 2],
    /// How many samples had labels, and for each label, in how many of them it was unknown.
    samples: u64,
    unknown: [u64; MAX_LABELS],
}

impl TracepointLabels {
    fn of(event: &PlannedEvent) -> Option<Self> {
        let (tracepoint, labels) =
            (event.spec.tracepoint.as_ref()?, &event.labels.as_ref()?.labels);
        let with_field =
            |form: &Form| Some((recorded_field(form, tracepoint).ok()??.clone(), form.clone()));
        let fields =
            labels.iter().map(|label| with_field(label.form.as_ref()?)).collect::<Option<_>>()?;
        let attr = event.ring_attr();
        Some(Self {
            attr: Attr { sample_type: attr.sample_type | SampleType::AUX, ..attr },
            fields,
        })
    }

    fn put(&self, raw: &[u8], list: &mut Vec<u8>) {
        for (label, (field, form)) in (0..).zip(&self.fields) {
            let text;
            let value = match (field.value(raw), form) {
                (Some(FieldValue::Number(0)), _) if field.is_pointer() => Value::None,
                (Some(FieldValue::Number(number)), Form::Number { is_hex, .. }) => {
                    match field.signed {
                        _ if *is_hex || field.is_pointer() => Value::Hex(number as u64),
                        true => Value::Signed(number as i64),
                        false => Value::Unsigned(number as u64),
                    }
                }
                (Some(FieldValue::Text(bytes)), Form::Text { is_shaped, .. }) => {
                    text = finished_text(bytes, is_shaped.then_some(State::Shape));
                    Value::Text(&text)
                }
                _ => Value::Unknown,
            };
            value.put(label, 0, list);
        }
    }
}

fn is_finished(entry: &Entry) -> bool {
    entry.header.kind <= kind::OTHER && entry.header.flags == 0 && entry.header.fold == 0
}

impl LabelFinisher {
    pub fn new(plan: &Plan) -> Option<Self> {
        Some(Self {
            plan: Arc::clone(plan.labels.as_ref()?),
            tracepoints: plan.events.iter().map(TracepointLabels::of).collect(),
            raw: RawEntries::default(),
            list: Vec::new(),
            record: BytesMut::new(),
            held: Default::default(),
            samples: 0,
            unknown: [0; MAX_LABELS],
        })
    }

    /// Writes the finished form of a list to `self.list`. A goroutine's labels are sorted by name,
    /// since a map has them in any order.
    fn finish_list(&mut self, thread: &ThreadView, raw_list: &[u8]) {
        self.list.clear();
        let (mut pairs, mut has_unknown_key) = (Vec::new(), false);
        let mut entries = Entry::all(raw_list);
        while let Some(entry) = entries.next() {
            let label = entry.header.label;
            if entry.is_key() {
                let mut pair = Vec::new();
                self.raw.finish(thread, entry, &mut pair);
                has_unknown_key |= !Entry::all(&pair).all(|key| key.header.kind == kind::TEXT);
                if let Some(value) = entries.next().filter(|_| !has_unknown_key) {
                    self.raw.finish(thread, value, &mut pair);
                    pairs.push(pair);
                }
                continue;
            }
            pairs.sort_by(|first, second| first[8..].cmp(&second[8..]));
            self.list.extend(pairs.drain(..).flatten());
            if std::mem::take(&mut has_unknown_key) {
                Value::Unknown.put(label, 0, &mut self.list);
            } else if self.list.len() < 2 * MAX_LIST_BYTES {
                self.raw.finish(thread, entry, &mut self.list);
            }
        }
    }

    fn count(&mut self, list: &[u8], samples: u64) {
        self.samples += samples;
        for (label, unknown) in (0..).zip(&mut self.unknown[..self.plan.labels.len()]) {
            if (Selector { label, key: None }).value_in(list) == Value::Unknown {
                *unknown += samples;
            }
        }
    }

    pub fn finish_sample<'a>(
        &'a mut self,
        machine: &mut Machine,
        sample: &Sample<'a>,
    ) -> Sample<'a> {
        if let Some(Some(tracepoint)) = self.tracepoints.get(sample.event) {
            self.list.clear();
            tracepoint.put(sample.details().unwrap_or_default().raw, &mut self.list);
        } else {
            let Some(list) = sample.labels() else { return *sample };
            if Entry::all(list).all(|entry| is_finished(&entry)) {
                self.count(list, 1);
                return *sample;
            }
            self.finish_list(&machine.view(sample.pid, sample.tid), list);
        }
        let list = std::mem::take(&mut self.list);
        self.count(&list, 1);
        self.record.clear();
        sample.put_with_labels(&list, &mut self.record);
        self.list = list;
        let attr = self.tracepoints[sample.event].as_ref().map_or(sample.attr, |it| &it.attr);
        let finished =
            Record::first(&self.record).and_then(|it| Sample::parse(it, attr, sample.event));
        finished.unwrap_or(*sample)
    }

    /// Keeps a note with a raw value of calls for later, and returns whether it did. Such a note has no
    /// time, so it overtakes the mappings that are needed to finish it.
    pub fn hold(&mut self, record: Record) -> bool {
        let is_raw = matches!(Note::parse(record), Some(Note::CallsOfValue(calls))
            if !Entry::all(calls.entry).all(|it| is_finished(&it)));
        if is_raw {
            self.held[0].extend_from_slice(record.bytes());
        }
        is_raw
    }

    /// Ends a round, and returns the notes that have been held for a whole one.
    pub fn take_held(&mut self) -> BytesMut {
        self.held.swap(0, 1);
        self.held[0].split()
    }

    /// Returns any other record as it is.
    pub fn finish_note<'a>(&'a mut self, machine: &mut Machine, record: Record<'a>) -> Record<'a> {
        self.record.clear();
        match Note::parse(record) {
            Some(Note::SlowCall { call, labels }) => {
                self.finish_list(&machine.view(call.pid, call.tid), labels);
                Note::SlowCall { call, labels: &self.list }.put(&mut self.record);
            }
            Some(Note::CallsOfValue(calls))
                if !Entry::all(calls.entry).all(|it| is_finished(&it)) =>
            {
                self.finish_list(&machine.view(calls.pid, calls.pid.main_thread()), calls.entry);
                Note::CallsOfValue(CallsOfValue { entry: &self.list, ..calls })
                    .put(&mut self.record);
            }
            _ => {}
        }
        Record::first(&self.record).unwrap_or(record)
    }

    /// For each label that was often unknown.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.plan.labels.iter().zip(self.unknown).filter_map(|(label, unknown)| {
            let share = unknown as f64 / self.samples.max(1) as f64;
            let cause = match label.origin {
                _ if self.plan.checks_access => {
                    format!("as in a process whose memory may not be read; {}", remedy("CAP_SYS_PTRACE"))
                }
                Origin::Variable | Origin::Argument => {
                    "as through a bad pointer, or in a process or a call that has just begun; check \
                     the expression"
                        .into()
                }
                Origin::Object => "as when a page fault waits for a mapped file".into(),
                _ => "as in a process that has just begun".into(),
            };
            (share >= MUCH_UNKNOWN && (unknown > FEW_UNKNOWN || self.plan.checks_access)).then(|| {
                format!("{label} could not be read in {unknown} of {} samples, {cause}", self.samples)
            })
        })
    }
}
