//! pprof's `profile.proto`.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;
use prost::Message;

use super::{Chosen, owner};
use crate::format::attr::Flags;
use crate::profile::collect::{Context, Profile};
use crate::profile::frames::FrameId;
use crate::profile::intern::{Interner, SliceInterner};
use crate::symbols::{DsoId, Place, Scope};
use crate::text::printable;

/// The messages, with only the fields that are written. Texts are indexes into `strings`.
mod proto {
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
        Function { "1" id: u64 = (uint64), "2" name: u64 = (uint64), "4" file: u64 = (uint64), }
    }
}

/// What goes into a profile besides its samples.
pub struct Pprof {
    pub inlines: bool,
    /// When it was taken, by the wall clock.
    pub span: Range<u64>,
    /// They follow the caption.
    pub comments: Vec<String>,
    /// Whether it is to be merged with those of other hosts. It then has no addresses, and its
    /// samples are labelled with their owners, not their threads.
    pub is_for_fleet: bool,
}

struct Builder<'a> {
    profile: &'a Profile,
    form: &'a Pprof,
    out: proto::Profile,
    strings: SliceInterner<u8>,
    locations: Interner<FrameId>,
    mappings: Interner<DsoId>,
    /// By name and file.
    functions: Interner<(u64, u64)>,
}

impl Builder<'_> {
    fn text(&mut self, text: &[u8]) -> u64 {
        let index = self.strings.intern(text);
        if index as usize == self.out.strings.len() {
            self.out.strings.push(printable(text).into());
        }
        index.into()
    }

    fn value_type(&mut self, kind: &str, unit: &str) -> proto::ValueType {
        proto::ValueType { kind: self.text(kind.as_bytes()), unit: self.text(unit.as_bytes()) }
    }

    /// Each binary is mapped once, at zero, so that addresses are offsets into it.
    fn mapping(&mut self, place: Place, has_line: bool) -> u64 {
        let index = self.mappings.intern(place.dso) as usize;
        if index == self.out.mappings.len() {
            let description = &self.profile.machine.symbols.dso(place.dso).description;
            let (path, build_id) =
                (self.text(&description.path), description.build_id.map(|id| id.to_string()));
            let build_id = self.text(build_id.unwrap_or_default().as_bytes());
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

    fn line(&mut self, scope: &Scope) -> proto::Line {
        let name = self.text(scope.function.as_deref().unwrap_or(b"[unknown]"));
        let file = self.text(scope.line.as_ref().map_or(&[], |line| line.file.as_bytes()));
        let id = u64::from(self.functions.intern((name, file))) + 1;
        if id > self.out.functions.len() as u64 {
            self.out.functions.push(proto::Function { id, name, file });
        }
        proto::Line { function: id, line: scope.line.as_ref().map_or(0, |line| line.line.into()) }
    }

    fn location(&mut self, frame: FrameId) -> u64 {
        let id = u64::from(self.locations.intern(frame)) + 1;
        if id > self.out.locations.len() as u64 {
            let (symbols, frame) = (&self.profile.machine.symbols, self.profile.frames.get(frame));
            let place = Place { dso: frame.dso, offset: frame.offset.unwrap_or(0) };
            let mut scopes = symbols.scopes_at(place);
            let line =
                scopes.pop().map_or_else(|| symbols.line_at(place), |outermost| outermost.line);
            scopes.retain(|_| self.form.inlines);
            scopes.push(Scope {
                function: Some(self.profile.frames.label(symbols, frame).into()),
                line,
            });
            let place = if self.form.is_for_fleet { Place { offset: 0, ..place } } else { place };
            let mapping = self.mapping(place, scopes[0].line.is_some());
            let lines = scopes.iter().map(|scope| self.line(scope)).collect();
            self.out.locations.push(proto::Location { id, mapping, address: place.offset, lines });
        }
        id
    }

    fn labels(&mut self, context: &Context) -> Vec<proto::Label> {
        let machine = &self.profile.machine;
        let name = |comm| printable(machine.comm(comm)).into_owned();
        let pairs = if self.form.is_for_fleet {
            let process = context.process_name.map(|comm| ("process_name", name(comm)));
            let path = printable(machine.cgroups.path(context.cgroup).unwrap_or_default());
            Vec::from_iter(process.into_iter().chain(owner::labels(&path)))
        } else {
            let [pid, tid] = [context.pid.0, context.tid.0].map(|id| id.to_string());
            vec![("thread", name(context.comm)), ("pid", pid), ("tid", tid)]
        };
        let label = |(key, text): (&str, String)| proto::Label {
            key: self.text(key.as_bytes()),
            text: self.text(text.as_bytes()),
        };
        pairs.into_iter().map(label).collect()
    }
}

/// `profile` must tell apart what the form has labels and addresses for.
pub fn write_pprof(
    out: &mut impl Write,
    profile: &Profile,
    chosen: &Chosen,
    form: &Pprof,
) -> Result<()> {
    let mut builder = Builder {
        profile,
        form,
        out: proto::Profile::default(),
        strings: SliceInterner::default(),
        locations: Interner::default(),
        mappings: Interner::default(),
        functions: Interner::default(),
    };
    builder.text(b"");
    let attr = &chosen.event.attr;
    let (kind, unit) = match attr.measures_time() {
        true if chosen.is_wall() => ("wall", "nanoseconds"),
        true => (if attr.is_clock() { "cpu" } else { "off_cpu" }, "nanoseconds"),
        false => (chosen.event.name.as_str(), "count"),
    };
    builder.out.sample_types =
        vec![builder.value_type("samples", "count"), builder.value_type(kind, unit)];
    builder.out.period_type = Some(builder.value_type(kind, unit));
    builder.out.period = match attr.has(Flags::FREQ) {
        true if attr.is_clock() && !chosen.has_waits => 1_000_000_000 / attr.period_or_freq.max(1),
        true => chosen.tally.kept_period / chosen.tally.kept.max(1),
        false => attr.period_or_freq,
    };
    let comments = [chosen.caption()].into_iter().chain(form.comments.iter().cloned());
    builder.out.comments = comments.map(|comment| builder.text(comment.as_bytes())).collect();
    (builder.out.start_ns, builder.out.duration_ns) =
        (form.span.start, form.span.end.saturating_sub(form.span.start));
    for bucket in profile.buckets() {
        let labels = builder.labels(bucket.context);
        let locations = profile.frames_of(&bucket).map(|frame| builder.location(frame)).collect();
        builder.out.samples.push(proto::Sample {
            locations,
            values: vec![bucket.weight.samples, bucket.weight.period],
            labels,
        });
    }
    Ok(out.write_all(&builder.out.encode_to_vec())?)
}
