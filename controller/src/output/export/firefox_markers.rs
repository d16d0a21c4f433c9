//! The kinds of marker in a Firefox profile.

use fxprof_processed_profile::{
    CategoryHandle, MarkerFieldFlags, MarkerFieldFormat, MarkerLocations, Profile, StaticSchemaMarker,
    StaticSchemaMarkerField, StringHandle,
};

/// The marker of a window, which also appears in the overview at the top of the profiler.
#[derive(Clone, Copy)]
pub struct WindowMarker {
    pub title: StringHandle,
    pub counters: StringHandle,
    pub caveats: StringHandle,
}

impl StaticSchemaMarker for WindowMarker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Window";
    const LOCATIONS: MarkerLocations = RegionMarker::LOCATIONS.union(MarkerLocations::TIMELINE_OVERVIEW);
    const CHART_LABEL: Option<&'static str> = Some("{marker.name}");
    const FIELDS: &'static [StaticSchemaMarkerField] =
        &[string_field("counters", "Counters"), string_field("unseen", "Not seen")];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.title
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, field_index: u32) -> StringHandle {
        [self.counters, self.caveats][field_index as usize]
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("a window's marker has no number fields")
    }
}

const fn string_field(key: &'static str, label: &'static str) -> StaticSchemaMarkerField {
    StaticSchemaMarkerField {
        key,
        label,
        format: MarkerFieldFormat::String,
        flags: MarkerFieldFlags::empty(),
    }
}

/// The marker of one call of a region.
pub struct RegionMarker {
    pub name: StringHandle,
}

impl StaticSchemaMarker for RegionMarker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Region";
    const LOCATIONS: MarkerLocations = MarkerLocations::MARKER_CHART.union(MarkerLocations::MARKER_TABLE);
    const CHART_LABEL: Option<&'static str> = Some("{marker.name}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.name
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        unreachable!("a region's marker has no fields")
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("a region's marker has no fields")
    }
}

/// The marker of one kernel or copy.
pub struct GpuMarker {
    pub name: StringHandle,
    pub region: StringHandle,
    pub bytes: u64,
}

impl StaticSchemaMarker for GpuMarker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "GpuWork";
    const LOCATIONS: MarkerLocations = WindowMarker::LOCATIONS;
    const CHART_LABEL: Option<&'static str> = Some("{marker.name}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[
        string_field("region", "Region"),
        StaticSchemaMarkerField { format: MarkerFieldFormat::Bytes, ..string_field("bytes", "Copied") },
    ];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.name
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        CategoryHandle::OTHER
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.region
    }

    fn number_field_value(&self, _: u32) -> f64 {
        self.bytes as f64
    }
}
