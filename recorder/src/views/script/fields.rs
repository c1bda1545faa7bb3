//! Which fields `script` prints: perf's `-F`.

use bitflags::bitflags;

use crate::format::attr::{Attr, SampleType, pmu};
use crate::near_misses::nearest;

bitflags! {
    /// The fields. Each flag is its name in `-F`, in upper case.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Fields: u32 {
        const COMM = 1;
        const PID = 1 << 1;
        const TID = 1 << 2;
        const CPU = 1 << 3;
        const MISC = 1 << 4;
        const TIME = 1 << 5;
        const PERIOD = 1 << 6;
        const EVENT = 1 << 7;
        const TRACE = 1 << 8;
        const ADDR = 1 << 9;
        const DATA_SRC = 1 << 10;
        const WEIGHT = 1 << 11;
        const INS_LAT = 1 << 12;
        const RETIRE_LAT = 1 << 13;
        const CGROUP = 1 << 14;
        const IP = 1 << 15;
        const SYM = 1 << 16;
        const SYMOFF = 1 << 17;
        const DSO = 1 << 18;
        const DSOFF = 1 << 19;
        const SRCLINE = 1 << 20;
        const IREGS = 1 << 21;
        const UREGS = 1 << 22;
        const BRSTACK = 1 << 23;
        const PHYS_ADDR = 1 << 24;
        const DATA_PAGE_SIZE = 1 << 25;
        const CODE_PAGE_SIZE = 1 << 26;
        const TOD = 1 << 27;
        const LABELS = 1 << 28;
    }
}

/// For each field, the sample type that it needs and the `record` flag that enables it.
const NEEDS: &[(Fields, SampleType, &str)] = &[
    (Fields::CPU, SampleType::CPU, "--sample-cpu"),
    (Fields::TIME, SampleType::TIME, "-T"),
    (Fields::TOD, SampleType::TIME, "-T"),
    (Fields::IP, SampleType::IP, "the default fields"),
    (Fields::ADDR, SampleType::ADDR, "-d"),
    (Fields::DATA_SRC, SampleType::DATA_SRC, "-d"),
    (Fields::WEIGHT, SampleType::WEIGHT.union(SampleType::WEIGHT_STRUCT), "-W"),
    (Fields::INS_LAT, SampleType::WEIGHT_STRUCT, "-W"),
    (Fields::RETIRE_LAT, SampleType::WEIGHT_STRUCT, "-W"),
    (Fields::CGROUP, SampleType::CGROUP, "--all-cgroups"),
    (Fields::IREGS, SampleType::REGS_INTR, "--intr-regs"),
    (Fields::UREGS, SampleType::REGS_USER, "--user-regs"),
    (Fields::BRSTACK, SampleType::BRANCH_STACK, "perf's -b"),
    (Fields::PHYS_ADDR, SampleType::PHYS_ADDR, "--phys-data"),
    (Fields::DATA_PAGE_SIZE, SampleType::DATA_PAGE_SIZE, "--data-page-size"),
    (Fields::CODE_PAGE_SIZE, SampleType::CODE_PAGE_SIZE, "--code-page-size"),
];

impl Fields {
    /// The fields that come after the call chain in a sample record, and are parsed only on demand.
    pub const DETAILS: Self = Self::from_bits_retain(
        Self::TRACE.bits()
            | Self::DATA_SRC.bits()
            | Self::WEIGHT.bits()
            | Self::INS_LAT.bits()
            | Self::RETIRE_LAT.bits()
            | Self::CGROUP.bits()
            | Self::IREGS.bits()
            | Self::UREGS.bits()
            | Self::BRSTACK.bits()
            | Self::PHYS_ADDR.bits()
            | Self::DATA_PAGE_SIZE.bits()
            | Self::CODE_PAGE_SIZE.bits(),
    );

    fn default_for(attr: &Attr) -> Self {
        let common = Self::COMM | Self::TID | Self::CPU | Self::TIME | Self::EVENT | Self::LABELS;
        let code = Self::IP | Self::SYM | Self::SYMOFF | Self::DSO;
        let memory = Self::ADDR
            | Self::DATA_SRC
            | Self::WEIGHT
            | Self::INS_LAT
            | Self::RETIRE_LAT
            | Self::PHYS_ADDR
            | Self::DATA_PAGE_SIZE
            | Self::CODE_PAGE_SIZE;
        match attr.kind {
            pmu::TRACEPOINT if attr.samples(SampleType::CALLCHAIN) => common | Self::TRACE | code,
            pmu::TRACEPOINT => common | Self::TRACE,
            pmu::RAW => common | Self::PERIOD | code | memory,
            _ => common | Self::PERIOD | code,
        }
    }
}

/// One `-F` argument, which replaces the list of fields or adds to it and removes from it.
#[derive(Clone, Debug, Default)]
pub struct FieldEdit {
    /// The event type that the edit applies to, or `None` for all types.
    kind: Option<u32>,
    replaces: bool,
    added: Fields,
    removed: Fields,
}

impl FieldEdit {
    /// Whether a `later` edit would leave this one without any effect.
    pub fn is_undone_by(&self, later: &Self) -> bool {
        later.replaces && later.kind.is_none_or(|kind| self.kind == Some(kind))
    }
}

impl std::str::FromStr for FieldEdit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, list) = match text.split_once(':') {
            None => (None, text),
            Some(("hw", list)) => (Some(pmu::HARDWARE), list),
            Some(("sw", list)) => (Some(pmu::SOFTWARE), list),
            Some(("trace", list)) => (Some(pmu::TRACEPOINT), list),
            Some(("raw", list)) => (Some(pmu::RAW), list),
            Some(("break", list)) => (Some(pmu::BREAKPOINT), list),
            Some((other, _)) => {
                return Err(format!(
                    "`{other}` is not a type of event; use hw, sw, trace, raw or break"
                ));
            }
        };
        let mut edit = Self { kind, ..Self::default() };
        for (position, word) in list.split(',').map(str::trim).enumerate() {
            let name = word.trim_start_matches(['+', '-']);
            let Some(field) = Fields::from_name(&name.to_uppercase()) else {
                let known: Vec<_> =
                    Fields::all().iter_names().map(|(name, _)| name.to_lowercase()).collect();
                let hint = nearest(name, &known)
                    .map(|near| format!(" (did you mean `{near}`?)"))
                    .unwrap_or_default();
                return Err(format!(
                    "the field `{name}` is not supported{hint}; the fields are {}",
                    known.join(", ")
                ));
            };
            edit.replaces |= position == 0 && name == word;
            if word.starts_with('-') {
                edit.removed |= field;
            } else {
                edit.added |= field;
            }
        }
        Ok(edit)
    }
}

/// A field that was asked for and that an event's samples lack.
pub struct Missing {
    pub field: String,
    pub record_flag: &'static str,
}

/// The fields to print for an event. Fields that its samples lack are left out, and are returned as
/// [`Missing`] if the user asked for them.
pub fn for_event(attr: &Attr, edits: &[FieldEdit]) -> (Fields, Vec<Missing>) {
    let mut fields = Fields::default_for(attr);
    let mut asked = Fields::empty();
    for edit in edits.iter().filter(|edit| edit.kind.is_none_or(|kind| kind == attr.kind)) {
        fields = (if edit.replaces { edit.added } else { fields | edit.added }) - edit.removed;
        asked = (asked | edit.added) & fields;
    }
    fields.set(Fields::DSO, fields.intersects(Fields::DSO | Fields::DSOFF));
    // These fields describe an address, so they imply `ip` unless another address is printed.
    if asked.intersects(Fields::SYM | Fields::DSO | Fields::SRCLINE)
        && !fields.intersects(Fields::ADDR | Fields::BRSTACK)
    {
        fields |= Fields::IP;
    }
    let mut missing = Vec::new();
    let lacking = NEEDS.iter().filter(|(_, bits, _)| !attr.samples(*bits)).map(|it| (it.0, it.2));
    for (field, record_flag) in
        lacking.chain((!attr.has_labels()).then_some((Fields::LABELS, "--label")))
    {
        fields -= field;
        let names = (asked & field)
            .iter_names()
            .map(|(name, _)| Missing { field: name.to_lowercase(), record_flag });
        missing.extend(names);
    }
    (fields, missing)
}
