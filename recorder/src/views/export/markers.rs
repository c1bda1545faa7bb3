//! The markers of the Firefox Profiler's timeline.

use fxprof_processed_profile::{
    CategoryHandle, MarkerFieldFlags, MarkerFieldFormat, MarkerLocations, Profile,
    StaticSchemaMarker, StaticSchemaMarkerField, StringHandle,
};
use recorder_common::waits::State;

const EVERYWHERE: MarkerLocations = MarkerLocations::MARKER_CHART
    .union(MarkerLocations::MARKER_TABLE)
    .union(MarkerLocations::TIMELINE_OVERVIEW);

pub struct Loss {
    pub what: &'static str,
    pub count: u64,
}

impl StaticSchemaMarker for Loss {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Loss";
    const LOCATIONS: MarkerLocations = EVERYWHERE;
    const TABLE_LABEL: Option<&'static str> = Some("{marker.data.count}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[StaticSchemaMarkerField {
        key: "count",
        label: "Count",
        format: MarkerFieldFormat::Integer,
        flags: MarkerFieldFlags::empty(),
    }];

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
