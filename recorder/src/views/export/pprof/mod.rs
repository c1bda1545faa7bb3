//! Writes a profile in pprof's format.

mod fit;
mod proto;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::iter::repeat;
use std::ops::Range;

use anyhow::Result;
use foldhash::HashMap;
use prost::Message;

use super::ChosenEvent;
use crate::format::attr::Flags;
use crate::format::event_kind::EventKind;
use crate::format::event_kind::Unit;
use crate::format::labels::Value;
use crate::machine::owner;
use crate::profile::collect::{Context, Profile};
use crate::profile::frames::{FrameId, Function, Inlines};
use crate::profile::histogram::Weight;
use crate::profile::intern::{Interner, SliceInterner};
use crate::symbols::{DsoId, FunctionScope, GoFunctions, Place};
use crate::text::{printable, shortened};

/// The most bytes that a protobuf field's tag and length add to its contents.
const FRAMING_BYTES: usize = 4;
/// An upper bound on the encoded size of a mapping.
const MAPPING_BYTES: usize = 48;
/// An upper bound on the encoded size of the fields that occur once in a profile.
const FIXED_BYTES: usize = 256;
/// In a profile with limits, longer strings are shortened so that no single frame fills it.
const MAX_TEXT_CHARS: usize = 4096;

/// The labels that say whose a sample is, each with what another label of that name is called.
const OWN_LABELS: [[&str; 2]; 7] = [
    ["thread", "label_thread"],
    ["pid", "label_pid"],
    ["tid", "label_tid"],
    ["process_name", "label_process_name"],
    ["systemd_unit", "label_systemd_unit"],
    ["container_id", "label_container_id"],
    ["pod_id", "label_pod_id"],
];

/// The most that a profile may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The number of pprof samples, each of which is a stack with its labels.
    pub samples: usize,
    /// The encoded size before compression.
    pub bytes: usize,
}

impl Limits {
    pub const NONE: Self = Self { samples: usize::MAX, bytes: usize::MAX };
}

/// How to write a profile, and the metadata that goes into it.
pub struct PprofOptions {
    pub inlines: bool,
    /// The profile's time range, in nanoseconds of wall-clock time.
    pub span: Range<u64>,
    /// Comments to add after the caption.
    pub comments: Vec<String>,
    /// Whether the profile will be merged with profiles of other hosts. It then has no addresses,
    /// and its samples are labelled by process name and cgroup instead of by thread.
    pub is_for_fleet: bool,
    pub limits: Limits,
}

/// The index of a list of labels in [`Builder::labels`].
type LabelsId = u32;

/// The sample types of `alloc` and of `heap`.
const MEMORY_TYPES: [[(&str, &str); 2]; 2] = [
    [("alloc_objects", "count"), ("alloc_space", "bytes")],
    [("inuse_objects", "count"), ("inuse_space", "bytes")],
];

/// What samples must share to be merged.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct SampleKind<'a> {
    /// The index of the first of the two sample types that their weight is in.
    column: usize,
    labels: Vec<(&'a str, String)>,
}

struct Builder<'a> {
    profile: &'a Profile,
    options: &'a PprofOptions,
    out: proto::Profile,
    strings: SliceInterner<u8>,
    locations: HashMap<FrameId, u64>,
    mappings: Interner<DsoId>,
    go_functions: HashMap<DsoId, Option<GoFunctions>>,
    /// The functions, as the string indexes of their name and file.
    functions: Interner<(u64, u64)>,
    /// Lists of label keys and values. Their texts are added to `strings` only when a sample uses
    /// them.
    labels: Interner<SampleKind<'a>>,
    /// The index of `heap`, if the profile has it.
    heap: Option<usize>,
    labels_by_context: HashMap<Context, LabelsId>,
    /// An upper bound on the size of `out`.
    bytes: usize,
}

impl<'a> Builder<'a> {
    /// Starts a profile that has everything except the samples.
    fn new(profile: &'a Profile, chosen: &ChosenEvent, options: &'a PprofOptions) -> Self {
        let mut builder = Self {
            profile,
            options,
            out: proto::Profile::default(),
            strings: SliceInterner::default(),
            locations: HashMap::default(),
            mappings: Interner::default(),
            go_functions: HashMap::default(),
            functions: Interner::default(),
            labels: Interner::default(),
            heap: chosen.heap,
            labels_by_context: HashMap::default(),
            bytes: FIXED_BYTES,
        };
        builder.text(b"");
        match chosen.event.attr.unit() {
            Unit::Bytes => builder.set_memory_types(chosen),
            _ => builder.set_types(chosen),
        }
        builder.add_comment(&chosen.caption());
        for comment in &options.comments {
            builder.add_comment(comment);
        }
        builder.out.start_ns = options.span.start;
        builder.out.duration_ns = options.span.end.saturating_sub(options.span.start);
        builder
    }

    fn set_types(&mut self, chosen: &ChosenEvent) {
        let attr = &chosen.event.attr;
        let (kind, unit) = if attr.unit() != Unit::Nanoseconds {
            (sample_type(&chosen.event.name), "count")
        } else if chosen.is_wall() {
            ("wall".into(), "nanoseconds")
        } else if attr.is_clock() {
            ("cpu".into(), "nanoseconds")
        } else {
            ("off_cpu".into(), "nanoseconds")
        };
        self.out.sample_types =
            vec![self.value_type("samples", "count"), self.value_type(&kind, unit)];
        self.out.period_type = Some(self.value_type(&kind, unit));
        self.out.period = if !attr.has(Flags::FREQ) {
            attr.period_or_freq
        } else if attr.is_clock() && !chosen.has_waits {
            1_000_000_000 / attr.period_or_freq.max(1)
        } else {
            chosen.tally.kept_period / chosen.tally.kept.max(1)
        };
    }

    fn set_memory_types(&mut self, chosen: &ChosenEvent) {
        let attr = &chosen.event.attr;
        let types = MEMORY_TYPES[..=usize::from(chosen.heap.is_some())].as_flattened();
        self.out.sample_types =
            types.iter().map(|(kind, unit)| self.value_type(kind, unit)).collect();
        let [_, (default, _)] = MEMORY_TYPES[usize::from(attr.event_kind() == EventKind::Heap)];
        self.out.default_sample_type = self.text(default.as_bytes());
        self.out.period_type = Some(self.value_type("space", "bytes"));
        self.out.period = attr.config2;
    }

    /// Interns a string, and returns its index in the string table.
    fn text(&mut self, text: &[u8]) -> u64 {
        let index = self.strings.intern(text);
        if index as usize == self.out.strings.len() {
            let most =
                if self.options.limits == Limits::NONE { usize::MAX } else { MAX_TEXT_CHARS };
            let text = shortened(&printable(text), most).into_owned();
            self.bytes += FRAMING_BYTES + text.len();
            self.out.strings.push(text);
        }
        index.into()
    }

    fn add_comment(&mut self, comment: &str) {
        let index = self.text(comment.as_bytes());
        self.out.comments.push(index);
        self.bytes += FRAMING_BYTES;
    }

    fn value_type(&mut self, kind: &str, unit: &str) -> proto::ValueType {
        proto::ValueType { kind: self.text(kind.as_bytes()), unit: self.text(unit.as_bytes()) }
    }

    /// Returns the id of the DSO's mapping. Each binary is mapped once, at address zero, so that
    /// addresses are offsets into it.
    fn mapping(&mut self, place: Place, has_line: bool) -> u64 {
        let index = self.mappings.intern(place.dso) as usize;
        if index == self.out.mappings.len() {
            let description = &self.profile.machine.symbols.dso(place.dso).description;
            let path = self.text(&description.path);
            let build_id = description.build_id.map(|id| id.to_string());
            let build_id = self.text(build_id.unwrap_or_default().as_bytes());
            self.bytes += MAPPING_BYTES;
            self.out.mappings.push(proto::Mapping {
                id: index as u64 + 1,
                path,
                build_id,
                has_functions: true,
                ..Default::default()
            });
        }
        let mapping = &mut self.out.mappings[index];
        mapping.limit = mapping.limit.max(place.offset.saturating_add(1));
        mapping.has_lines |= has_line;
        mapping.has_files |= has_line;
        mapping.id
    }

    /// `start_line` is that of the function, or 0 if it is not known.
    fn line(&mut self, scope: &FunctionScope, start_line: u32) -> proto::Line {
        let name = self.text(scope.function.as_deref().unwrap_or(b"[unknown]"));
        let file = self.text(scope.line.as_ref().map_or(&[], |line| line.file.as_bytes()));
        let id = u64::from(self.functions.intern((name, file))) + 1;
        if id > self.out.functions.len() as u64 {
            let function = proto::Function { id, name, file, start_line: start_line.into() };
            self.bytes += FRAMING_BYTES + function.encoded_len();
            self.out.functions.push(function);
        }
        proto::Line { function: id, line: scope.line.as_ref().map_or(0, |line| line.line.into()) }
    }

    fn add_location(&mut self, mapping: u64, address: u64, scopes: &[(FunctionScope, u32)]) -> u64 {
        let id = self.out.locations.len() as u64 + 1;
        let lines =
            scopes.iter().map(|(scope, start_line)| self.line(scope, *start_line)).collect();
        let location = proto::Location { id, mapping, address, lines };
        self.bytes += FRAMING_BYTES + location.encoded_len();
        self.out.locations.push(location);
        id
    }

    /// Adds a synthetic location, which is in no binary.
    fn location_named(&mut self, name: &str) -> u64 {
        self.add_location(0, 0, &[(FunctionScope { function: Some(name.into()), line: None }, 0)])
    }

    fn location(&mut self, id: FrameId) -> u64 {
        if let Some(&known) = self.locations.get(&id) {
            return known;
        }
        let symbols = &self.profile.machine.symbols;
        let frame = self.profile.frames.get(id);
        let place = Place { dso: frame.dso, offset: frame.offset.unwrap_or(0) };
        let mut scopes = symbols.scopes_at(place);
        if scopes.is_empty() {
            scopes.push(FunctionScope { function: None, line: symbols.line_at(place) });
        }
        let go =
            self.go_functions.entry(frame.dso).or_insert_with(|| symbols.go_functions(frame.dso));
        let start_lines = go.as_ref().map(|go| go.start_lines(place.offset));
        let start_lines = start_lines.filter(|it| it.len() == scopes.len()).unwrap_or_default();
        let mut scopes =
            Vec::from_iter(scopes.into_iter().zip(start_lines.into_iter().chain(repeat(0))));
        // After a trim each inlined function is a frame of its own, since only some may be left.
        let inlined = match frame.function {
            Function::Inlined { name, .. } => Some(self.profile.frames.text(name)),
            _ => None,
        };
        let is_own = |(scope, _): &(FunctionScope, _)| {
            inlined.is_some() && scope.function.as_deref() == inlined
        };
        let own = scopes.iter().position(is_own).unwrap_or(scopes.len() - 1);
        scopes.truncate(own + 1);
        scopes[own].0.function = Some(self.profile.frames.label(symbols, frame).into());
        if !self.options.inlines || self.profile.frames.detail.inlines == Inlines::Always {
            scopes.drain(..own);
        }
        let place = if self.options.is_for_fleet { Place { offset: 0, ..place } } else { place };
        let mapping = self.mapping(place, scopes[0].0.line.is_some());
        let location = self.add_location(mapping, place.offset, &scopes);
        self.locations.insert(id, location);
        location
    }

    fn labels_id(&mut self, context: &Context) -> LabelsId {
        if let Some(&known) = self.labels_by_context.get(context) {
            return known;
        }
        let machine = &self.profile.machine;
        let name = |comm| printable(machine.comm(comm)).into_owned();
        let mut pairs = if self.options.is_for_fleet {
            let process = context.process_name.map(|comm| ("process_name", name(comm)));
            let path = printable(machine.cgroups.path(context.cgroup).unwrap_or_default());
            Vec::from_iter(process.into_iter().chain(owner::labels(&path)))
        } else {
            let [pid, tid] = [context.pid.0, context.tid.0].map(|id| id.to_string());
            vec![("thread", name(context.comm)), ("pid", pid), ("tid", tid)]
        };
        let labels = &self.profile.labels;
        for id in labels.ids(context.labels).filter(|&id| labels.value(id) != Value::None) {
            let name = labels.name(id.column);
            // A process chooses the names of its goroutines' labels, and must not pass for another.
            let renamed =
                OWN_LABELS.iter().find(|[own, _]| *own == name).map(|[_, renamed]| *renamed);
            pairs.push((renamed.unwrap_or(name), labels.value(id).shown()));
        }
        let column = if self.heap == Some(context.event as usize) { 2 } else { 0 };
        let id = self.labels.intern(SampleKind { column, labels: pairs });
        self.labels_by_context.insert(*context, id);
        id
    }

    /// Adds a sample whose `frames` run leaf first, unless that would exceed the limits. A rejected
    /// sample can still leave the profile over the limits by one frame, or by its labels.
    fn try_add(
        &mut self,
        frames: impl IntoIterator<Item = FrameId>,
        root: Option<u64>,
        labels: LabelsId,
        weight: Weight,
        limits: Limits,
    ) -> bool {
        if self.out.samples.len() >= limits.samples || self.bytes > limits.bytes {
            return false;
        }
        let SampleKind { column, labels } = self.labels.get(labels).clone();
        let mut values = vec![0; self.out.sample_types.len()];
        values[column..][..2].copy_from_slice(&[weight.samples, weight.period]);
        let mut sample = proto::Sample { values, ..Default::default() };
        for (key, text) in labels {
            let (key, text) = (self.text(key.as_bytes()), self.text(text.as_bytes()));
            sample.labels.push(proto::Label { key, text });
        }
        for frame in frames {
            if self.bytes > limits.bytes {
                return false;
            }
            sample.locations.push(self.location(frame));
        }
        sample.locations.extend(root);
        let bytes = self.bytes + FRAMING_BYTES + sample.encoded_len();
        if bytes > limits.bytes {
            return false;
        }
        self.bytes = bytes;
        self.out.samples.push(sample);
        true
    }

    /// Adds the samples until one does not fit. Returns whether they all fit.
    fn try_add_all(&mut self, limits: Limits) -> bool {
        let profile = self.profile;
        profile.buckets().all(|bucket| {
            let labels = self.labels_id(bucket.context);
            self.try_add(profile.frames_of(&bucket), None, labels, bucket.weight, limits)
        })
    }
}

/// Converts an event's name to one that Pyroscope and Parca accept: letters, digits and `_`,
/// starting with a letter.
fn sample_type(event: &str) -> String {
    let words = event.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = Vec::from_iter(words).join("_");
    // The first sample type is `samples`, and the two must differ.
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) && name != "samples" {
        name
    } else {
        format!("event_{name}")
    }
}

/// `profile` must have been collected with the labels and addresses that `options` asks for.
pub fn write_pprof(
    out: &mut impl Write,
    profile: &Profile,
    chosen: &ChosenEvent,
    options: &PprofOptions,
) -> Result<()> {
    let mut builder = Builder::new(profile, chosen, options);
    if !builder.try_add_all(options.limits) {
        builder = Builder::new(profile, chosen, options);
        builder.add_merging_rare_stacks(options.limits);
    }
    Ok(out.write_all(&builder.out.encode_to_vec())?)
}
