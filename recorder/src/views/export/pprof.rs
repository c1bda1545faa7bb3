//! pprof's `profile.proto`.

use std::io::Write;

use anyhow::Result;
use prost::Message;

use super::Chosen;
use crate::format::attr::Flags;
use crate::profile::collect::Profile;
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

struct Builder<'a> {
    profile: &'a Profile,
    inlines: bool,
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
            scopes.retain(|_| self.inlines);
            scopes.push(Scope {
                function: Some(self.profile.frames.label(symbols, frame).into()),
                line,
            });
            let mapping = self.mapping(place, scopes[0].line.is_some());
            let lines = scopes.iter().map(|scope| self.line(scope)).collect();
            self.out.locations.push(proto::Location { id, mapping, address: place.offset, lines });
        }
        id
    }
}

/// `profile` must tell addresses and threads apart. `span` is when it was taken, by the wall clock.
pub fn write_pprof(
    out: &mut impl Write,
    profile: &Profile,
    chosen: &Chosen,
    inlines: bool,
    span: std::ops::Range<u64>,
) -> Result<()> {
    let mut builder = Builder {
        profile,
        inlines,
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
    builder.out.period = if attr.has(Flags::FREQ) {
        chosen.tally.kept_period / chosen.tally.kept.max(1)
    } else {
        attr.period_or_freq
    };
    builder.out.comments = vec![builder.text(chosen.caption().as_bytes())];
    (builder.out.start_ns, builder.out.duration_ns) =
        (span.start, span.end.saturating_sub(span.start));
    for bucket in profile.buckets() {
        let context = bucket.context;
        let [pid, tid] = [context.pid.0, context.tid.0].map(|id| id.to_string());
        let labels = [
            ("thread", profile.machine.comm(context.comm)),
            ("pid", pid.as_bytes()),
            ("tid", tid.as_bytes()),
        ];
        let labels = labels
            .map(|(key, text)| proto::Label {
                key: builder.text(key.as_bytes()),
                text: builder.text(text),
            })
            .into();
        let locations = profile.frames_of(&bucket).map(|frame| builder.location(frame)).collect();
        builder.out.samples.push(proto::Sample {
            locations,
            values: vec![bucket.weight.samples, bucket.weight.period],
            labels,
        });
    }
    Ok(out.write_all(&builder.out.encode_to_vec())?)
}
