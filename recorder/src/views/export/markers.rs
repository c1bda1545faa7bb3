//! The markers of the Firefox Profiler's timeline.

use fxprof_processed_profile::{
    CategoryHandle, MarkerFieldFlags, MarkerFieldFormat, MarkerLocations, Profile,
    StaticSchemaMarker, StaticSchemaMarkerField, StringHandle,
};
use recorder_common::waits::State;

use crate::format::Header;
use crate::format::record::{Kind, Record, misc};

const EVERYWHERE: MarkerLocations = MarkerLocations::MARKER_CHART
    .union(MarkerLocations::MARKER_TABLE)
    .union(MarkerLocations::TIMELINE_OVERVIEW);

const fn field(
    key: &'static str,
    label: &'static str,
    format: MarkerFieldFormat,
) -> StaticSchemaMarkerField {
    StaticSchemaMarkerField { key, label, format, flags: MarkerFieldFlags::empty() }
}

/// Lost samples, lost records or throttling. The HTML page shows these too.
pub struct Loss {
    pub what: &'static str,
    pub count: u64,
}

impl Loss {
    /// The time and the loss that a record reports, if it reports one.
    pub fn from_record(header: &Header, record: Record) -> Option<(u64, Self)> {
        let (what, count) = match record.kind() {
            Kind::LOST_SAMPLES if record.misc() & misc::LOST_SAMPLES_BPF == 0 => {
                ("Lost samples", record.word(0)?)
            }
            Kind::LOST => ("Lost records", record.word(1).filter(|&count| count > 0)?),
            Kind::THROTTLE => ("Throttled", 1),
            _ => return None,
        };
        Some((header.events.trailer(record)?.1.time, Self { what, count }))
    }
}

impl StaticSchemaMarker for Loss {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Loss";
    const LOCATIONS: MarkerLocations = EVERYWHERE;
    const TABLE_LABEL: Option<&'static str> = Some("{marker.data.count}");
    const FIELDS: &'static [StaticSchemaMarkerField] =
        &[field("count", "Count", MarkerFieldFormat::Integer)];

    fn name(&self, profile: &mut Profile) -> StringHandle {
        profile.intern_string(self.what)
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        unreachable!("the marker has no text field")
    }

    fn number_field_value(&self, _: u32) -> f64 {
        self.count as f64
    }
}

pub struct Wait {
    pub state: State,
    pub category: CategoryHandle,
}

impl StaticSchemaMarker for Wait {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Wait";
    const LOCATIONS: MarkerLocations = EVERYWHERE;
    const FIELDS: &'static [StaticSchemaMarkerField] = &[];

    fn name(&self, profile: &mut Profile) -> StringHandle {
        profile.intern_string(self.state.name())
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        self.category
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        unreachable!("the marker has no field")
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("the marker has no field")
    }
}

pub struct SlowCall {
    pub rank: u32,
    pub length_ns: u64,
    pub ending: StringHandle,
}

impl StaticSchemaMarker for SlowCall {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "SlowCall";
    const LOCATIONS: MarkerLocations = EVERYWHERE;
    const TABLE_LABEL: Option<&'static str> = Some("--call {marker.data.rank}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[
        field("rank", "Rank", MarkerFieldFormat::Integer),
        field("length", "Length", MarkerFieldFormat::Duration),
        field("ending", "Ending", MarkerFieldFormat::String),
    ];

    fn name(&self, profile: &mut Profile) -> StringHandle {
        profile.intern_string("Slow call")
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.ending
    }

    fn number_field_value(&self, index: u32) -> f64 {
        if index == 0 { self.rank.into() } else { self.length_ns as f64 / 1e6 }
    }
}
