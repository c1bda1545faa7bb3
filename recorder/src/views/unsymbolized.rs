//! Counts the samples of a view that could not be symbolized, and tells the user which binaries
//! they are in, why the symbols are missing and how to get them.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::format::sample::Sample;
use crate::host::packages;
use crate::machine::ThreadView;
use crate::profile::cache::AddressCache;
use crate::profile::calls::CallGraphs;
use crate::profile::collect::Profile;
use crate::profile::frames::Function;
use crate::symbols::{DsoId, MissingInfo, Origin, Symbols};
use crate::text::printable;

/// The user is told only if more than this share of the samples has no symbol.
const MIN_REPORTED_PERCENT: f64 = 1.0;
/// A binary with a smaller share of the samples is not listed, unless it is the first.
const MIN_LISTED_PERCENT: f64 = 0.1;
const MAX_BINARIES: usize = 5;

/// The number of samples without a symbol in each DSO. Only the sampled instruction counts, not the
/// rest of the stack.
#[derive(Default)]
pub struct UnsymbolizedSamples {
    /// All samples, with a symbol or not.
    samples: u64,
    nameless: HashMap<DsoId, u64>,
}

impl UnsymbolizedSamples {
    /// `nameless_in` is the DSO of samples without a symbol, and `None` for samples with one.
    fn add(&mut self, nameless_in: Option<DsoId>, samples: u64) {
        self.samples = self.samples.saturating_add(samples);
        if let Some(count) = nameless_in.map(|dso| self.nameless.entry(dso).or_default()) {
            *count = count.saturating_add(samples);
        }
    }

    pub fn of_profile(profile: &Profile) -> Self {
        let mut all = Self::default();
        for bucket in profile.buckets() {
            let frame = profile.frames.get(bucket.leaf);
            let is_nameless =
                matches!(frame.function, Function::Unknown(_) | Function::Nameless(_));
            all.add(is_nameless.then_some(frame.dso), bucket.weight.samples);
        }
        all
    }

    pub fn of_calls(calls: &CallGraphs, symbols: &Symbols) -> Self {
        let mut all = Self::default();
        let places = calls.graphs.iter().flat_map(|graph| graph.instructions.iter());
        for (&place, weight) in places.filter(|(place, _)| symbols.has(place.dso)) {
            all.add(symbols.symbol_at(place).is_none().then_some(place.dso), weight.samples);
        }
        all
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    pub fn log(&self, symbols: &Symbols) {
        if let Some(text) = self.text(symbols) {
            log::info!("note: {text}");
        }
    }

    /// The message for the user. `None` if few samples lack a symbol, or if warnings have already
    /// explained all of them.
    pub fn text(&self, symbols: &Symbols) -> Option<String> {
        let percent = |count: u64| 100.0 * count as f64 / self.samples.max(1) as f64;
        let total =
            percent(self.nameless.values().fold(0, |sum, &count| sum.saturating_add(count)));
        if total <= MIN_REPORTED_PERCENT {
            return None;
        }
        let mut binaries = Vec::from_iter(&self.nameless);
        binaries.sort_unstable_by_key(|&(dso, count)| (Reverse(count), dso));
        let lacking = binaries
            .into_iter()
            .filter_map(|(&dso, &count)| Some((dso, percent(count), symbols.missing_info(dso)?)));
        let mut lines = Vec::new();
        let mut unlisted = 0;
        for (dso, share, lack) in lacking {
            if lines.is_empty() || lines.len() < MAX_BINARIES && share >= MIN_LISTED_PERCENT {
                lines.push(format!("\n  {share:5.1}% {}", explain(symbols, dso, lack)));
            } else {
                unlisted += 1;
            }
        }
        let others = if unlisted > 0 {
            format!("\n  and the rest in {unlisted} more")
        } else {
            String::new()
        };
        (!lines.is_empty())
            .then(|| format!("{total:.1}% of the samples have no name:{}{others}", lines.concat()))
    }
}

/// Says where the samples are, why they have no symbol and what to do about it.
fn explain(symbols: &Symbols, dso: DsoId, lack: MissingInfo) -> String {
    let dso = symbols.dso(dso);
    let may_search = !symbols.is_recording_only();
    let name = printable(&dso.short_name);
    let path = printable(&dso.description.path);
    let can_fetch = may_search && dso.description.build_id.is_some();
    let or_fetch = if can_fetch { ", or pass --debuginfod" } else { "" };
    let package =
        || if may_search { packages::debug_package_for(&dso.description.path) } else { None };
    match (lack, dso.description.origin) {
        (MissingInfo::Mapping, _) => {
            "at addresses of which no record says what was there, such as \
                               in another program's eBPF code, or after side-band records were lost"
                .into()
        }
        (MissingInfo::Symbols, Origin::Vdso { .. }) => {
            format!("in {name}, which has few symbols; install the kernel's debug package")
        }
        (MissingInfo::Binary, Origin::Vdso { .. }) => {
            format!("in {name} of another kernel; read the recording on the machine that made it")
        }
        (MissingInfo::Symbols, _) => match package() {
            Some(package) => format!("in {name}, which is stripped; install {package}{or_fetch}"),
            None => format!(
                "in {name}, which is stripped; install its debug symbols, as from a -dbgsym or \
                 -debuginfo package{or_fetch}"
            ),
        },
        (MissingInfo::Binary, _) => format!(
            "in {path}, which is missing or unreadable here and has no names in the recording; put \
             it under a folder and pass --symfs{or_fetch}"
        ),
        (MissingInfo::TrustedJitMap(distrust), _) => {
            let path = dso.compiler.dump.as_deref().map_or(path, printable);
            format!("in JIT code for which {path} is not used: it {}", distrust.explanation())
        }
        (MissingInfo::JitMap, _) if let Some(dump) = &dso.compiler.dump => format!(
            "in JIT code whose jitdump {} is missing; put it under a folder and pass --symfs",
            printable(dump)
        ),
        (MissingInfo::JitMap | MissingInfo::JitMapEntry, Origin::Jit(_))
            if let Some(runtime) = dso.compiler.runtime =>
        {
            format!(
                "in code that {} compiled and did not describe; {}",
                runtime.name(),
                runtime.remedy()
            )
        }
        (MissingInfo::JitMap, _) => format!(
            "in JIT code without a map at {path}; have its runtime write one, as node does with \
             --perf-basic-prof"
        ),
        (MissingInfo::JitMapEntry, _) => {
            format!("in JIT code that {path} does not list; have its runtime write the map again")
        }
        (MissingInfo::KernelSymbols, _) => {
            format!(
                "in {name}, where kallsyms has no symbol; pass --kallsyms with the recorded machine's"
            )
        }
    }
}

/// Builds a [`UnsymbolizedSamples`] sample by sample, for views that do not collect a profile.
#[derive(Default)]
pub struct UnsymbolizedCounter {
    pub counts: UnsymbolizedSamples,
    nameless_in: AddressCache<Option<DsoId>>,
}

impl UnsymbolizedCounter {
    #[inline]
    pub fn count(&mut self, thread: &ThreadView, sample: &Sample) {
        let mode = sample.mode();
        let address = thread.named_ip(sample);
        let nameless_in =
            self.nameless_in.get_or_insert_with(thread.version(mode), address, || {
                let place = thread.locate(mode, address);
                thread.machine.symbols.symbol_at(place).is_none().then_some(place.dso)
            });
        self.counts.add(nameless_in, sample.count());
    }
}
