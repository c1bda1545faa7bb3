//! The maps through which all programs of a recording read labels. See `recorder_common::labels`.

mod call_values;
mod locations;
mod settings;
mod system_calls;

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use aya::Ebpf;
use recorder_common::calls::Following;
use recorder_common::labels::fold::{STATES, State, Transition};
use recorder_common::labels::matching::{LabelTest, LabelTests, MAX_TESTS};
use recorder_common::labels::{MAX_LABELLED_CALLS, MAX_RECIPES, SETS, Tables, WAYS, value_slots};
use zerocopy::IntoBytes;

pub use self::call_values::CallValues;
pub use self::locations::{Locations, ProcessKey};
pub use self::settings::label_settings;
use super::map_array;
use super::probes::{ObjectMaker, map_fd, replace_map};
use crate::filter::Filter;
use crate::filter::predicate::Predicate;
use crate::format::Pid;
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::LabelPlan;
use crate::plan::capabilities::Capabilities;

pub struct LabelMaps {
    pub plan: Arc<LabelPlan>,
    pub locations: Locations,
    /// Set if calls are followed.
    pub call_values: Option<CallValues>,
    tables: SharedMemory,
    shared: Vec<(&'static str, OwnedFd)>,
}

impl LabelMaps {
    pub fn load(plan: &Arc<LabelPlan>, host: &dyn Capabilities) -> Result<Self> {
        if !host.may_use_ebpf() {
            return Err(refusal::ebpf_privilege("--label"));
        }
        Self::make(plan, host).with_context(|| refusal::program("--label"))
    }

    fn make(plan: &Arc<LabelPlan>, host: &dyn Capabilities) -> Result<Self> {
        let for_calls = |entries: u32| if plan.subjects > 0 { entries } else { 1 };
        let value_slots = for_calls(plan.labels.len() as u32 * value_slots::PER_LABEL);
        let sizes = [
            ("LABEL_TABLES", 1),
            ("LABEL_RECIPES", MAX_RECIPES),
            ("LABEL_LOCATIONS", SETS * WAYS),
            ("CALL_LABELS", for_calls(MAX_LABELLED_CALLS)),
            ("CALL_VALUES", value_slots),
            ("VALUE_CLAIMS", value_slots),
        ];
        let mut ebpf = ObjectMaker::new(Following::NOTHING, host)?.make(&sizes)?;
        let shared =
            sizes.iter().map(|&(name, _)| Ok((name, map_fd(&ebpf, name)?.try_clone_to_owned()?)));
        let shared = shared.collect::<Result<_>>()?;
        let tables = map_array(&ebpf, "LABEL_TABLES", size_of::<Tables>())?;
        tables.store_words(offset_of!(Tables, system_calls), system_calls::table().as_bytes());
        tables.store_words(offset_of!(Tables, folds), fold_table().as_bytes());
        Ok(Self {
            plan: Arc::clone(plan),
            locations: Locations::new(&ebpf)?,
            call_values: (plan.subjects > 0)
                .then(|| CallValues::new(&mut ebpf, plan))
                .transpose()?,
            tables,
            shared,
        })
    }

    /// Makes another object use these maps. None of its programs may be loaded yet.
    pub(super) fn share_with(&self, other: &Ebpf) -> Result<()> {
        let mut needed = self.shared.iter().filter(|(name, _)| other.map(name).is_some());
        needed.try_for_each(|(name, map)| replace_map(other, name, map.as_fd()))
    }

    /// The processes in which a program has lacked a location since the last call.
    pub fn take_wanted(&self) -> impl Iterator<Item = Pid> {
        let offsets = (offset_of!(Tables, wanted)..offset_of!(Tables, system_calls)).step_by(8);
        let pids = offsets.map(|offset| self.tables.word(offset).swap(0, Ordering::Relaxed));
        pids.filter(|&pid| pid != 0).map(|pid| Pid(pid as i32))
    }
}

fn fold_table() -> Vec<u16> {
    let row = |number| {
        let state = State::numbered(number);
        (0..=u8::MAX).map(move |byte| state.map_or(Transition(0), |it| it.transition(byte)).0)
    };
    (0..STATES as u16).flat_map(row).collect()
}

/// One event's tests on labels.
pub struct KernelLabelTests(SharedMemory);

impl KernelLabelTests {
    pub(super) fn new(ebpf: &Ebpf, filter: &Filter) -> Result<Self> {
        let tests = Self(map_array(ebpf, "LABEL_TESTS", size_of::<LabelTests>())?);
        tests.write(filter);
        Ok(tests)
    }

    /// Like [`super::LiveFilter::write`].
    pub(super) fn write(&self, filter: &Filter) {
        let tests = filter.facts().filter_map(|(fact, predicate)| match predicate {
            Predicate::Label(test) => test.for_kernel(fact),
            _ => None,
        });
        let tests: Vec<LabelTest> = tests.take(MAX_TESTS).collect();
        self.0.store_words(offset_of!(LabelTests, tests), tests.as_bytes());
        self.0.word(offset_of!(LabelTests, len)).store(tests.len() as u64, Ordering::Release);
    }
}
