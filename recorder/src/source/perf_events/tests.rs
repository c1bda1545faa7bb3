//! Tests of plans for simulated machines. Each machine refuses what its PMU's driver refuses in
//! Linux 6.12.

use std::fs;

use rustix::io::Errno;
use tempfile::TempDir;

use anyhow::Result;

use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, UserStack, pmu};
use crate::host::cgroups::OpenCgroup;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::KernelTypes;
use crate::plan::capabilities::{Capabilities, Trial};
use crate::plan::events::Pmus;
use crate::plan::options::{CallGraph, EventChoice, Options, PrivilegeLevel, Sampling};
use crate::plan::{Delivery, Plan, PlannedEvent};

struct Fixture {
    sysfs: TempDir,
    types: KernelTypes,
    refuse: fn(&Attr) -> Option<Errno>,
}

impl Capabilities for Fixture {
    fn online(&self) -> Result<CpuList> {
        Ok("0-7".parse().unwrap())
    }

    fn pmus(&self) -> Pmus {
        Pmus { root: self.sysfs.path().into() }
    }

    fn types(&self) -> &KernelTypes {
        &self.types
    }

    fn try_event(&self, trial: Trial) -> Result<(), Errno> {
        (self.refuse)(trial.attr).map_or(Ok(()), Err)
    }

    fn samples_have_cgroup_id(&self, _: &OpenCgroup) -> bool {
        true
    }

    fn may_use_ebpf(&self) -> bool {
        true
    }

    fn runs_ebpf(&self) -> bool {
        true
    }
}

impl Fixture {
    /// Each line of `files` has a path in the simulated sysfs, and that file's contents.
    fn new(files: &str, refuse: fn(&Attr) -> Option<Errno>) -> Self {
        let sysfs = tempfile::tempdir().unwrap();
        for (path, text) in files.lines().filter_map(|line| line.trim().split_once(' ')) {
            let path = sysfs.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Self { sysfs, types: KernelTypes::default(), refuse }
    }

    /// An empty `event` means the default event.
    fn try_plan(
        &self,
        event: &str,
        filter: &str,
        adjust: impl FnOnce(&mut Sampling),
    ) -> Result<Plan> {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let choice = EventChoice {
            text: given(event),
            filters: Vec::from_iter(given(filter)),
            is_wall: false,
        };
        let mut options = Options { events: vec![choice], ..Options::default() };
        adjust(&mut options.sampling);
        crate::source::plan(&options, self)
    }

    fn event(&self, event: &str, filter: &str, adjust: impl FnOnce(&mut Sampling)) -> PlannedEvent {
        self.try_plan(event, filter, adjust).unwrap().events.remove(0)
    }
}

fn stacks(call_graph: CallGraph) -> impl FnOnce(&mut Sampling) {
    move |sampling| {
        sampling.fields = SampleType::CALLCHAIN;
        sampling.call_graph = Some(call_graph);
    }
}

fn plain(_: &mut Sampling) {}

const CORE_PMU: &str = "cpu/type 4
    cpu/format/event config:0-7
    cpu/events/cpu-cycles event=0x76
    ibs_op/type 11
    ibs_op/format/cnt_ctl config:19";

/// Precise cycles go to IBS, which supports precision up to 2 and can exclude neither guests nor
/// the kernel.
fn amd() -> Fixture {
    Fixture::new(CORE_PMU, |attr| {
        let is_cycles = matches!((attr.kind, attr.config), (pmu::HARDWARE, 0) | (pmu::RAW, 0x76));
        let excludes = attr.flags.intersects(Flags::EXCLUDE_GUEST | Flags::EXCLUDE_KERNEL);
        match attr.precision() {
            0 if attr.kind != 11 => None,
            3 => Some(Errno::OPNOTSUPP),
            _ if !is_cycles && attr.kind != 11 => Some(Errno::OPNOTSUPP),
            _ => excludes.then_some(Errno::INVAL),
        }
    })
}

fn intel() -> Fixture {
    Fixture::new(CORE_PMU, |_| None)
}

#[test]
fn the_default_event_has_the_pmus_highest_precision_and_excludes_guests_if_possible() {
    let opened = |machine: Fixture, event| {
        let attr = machine.event(event, "", plain).spec.attr;
        (attr.precision(), attr.has(Flags::EXCLUDE_GUEST))
    };
    assert_eq!([opened(intel(), ""), opened(amd(), "")], [(3, true), (2, false)]);
    assert_eq!([opened(amd(), "cycles"), opened(amd(), "cycles:G")], [(0, true), (0, false)]);
    assert_eq!([opened(amd(), "cycles:uP"), opened(amd(), "instructions:P")], [(0, true); 2]);
}

#[test]
fn a_precision_that_was_asked_for_is_left_for_the_kernel_to_refuse() {
    assert_eq!(amd().event("cycles:ppp", "", plain).spec.attr.precision(), 3);
}

#[test]
fn no_event_is_precise_by_default_where_its_stacks_are_copied() {
    for event in ["", "cycles:P"] {
        let cases = [
            amd().event(event, "", stacks(CallGraph::Dump(8192))),
            amd().event(event, "", stacks(CallGraph::Whole)),
            amd().event(event, "stack == f", plain),
            amd().event(event, "stack == f", |it| it.aggregate = Some(std::time::Duration::MAX)),
        ];
        let kinds = cases.map(|it| (it.spec.attr.precision(), it.user_stack));
        let copied = (0, UserStack::Copied);
        assert_eq!(kinds, [(0, UserStack::Dumped), copied, copied, copied], "{event}");
    }
}

#[test]
fn a_pmus_own_name_for_an_event_wins() {
    let attr = amd().event("cpu/cpu-cycles/p", "", plain).spec.attr;
    assert_eq!((attr.kind, attr.config, attr.precision()), (pmu::RAW, 0x76, 1));
    let attr = amd().event("cpu/branch-misses/", "", plain).spec.attr;
    assert_eq!((attr.kind, attr.config), (pmu::HARDWARE, 5));
}

#[test]
fn big_and_little_cores_are_sampled_on_a_kernel_without_extended_types() {
    let of_pmu = |name, kind, cpus| {
        format!(
            "{name}/type {kind}\n{name}/cpus {cpus}\n{name}/format/event config:0-15\n{name}/events/cpu_cycles event=0x11\n"
        )
    };
    let files = of_pmu("armv8_cortex_a53", 8, "0-3") + &of_pmu("armv8_cortex_a72", 9, "4-7");
    let machine = Fixture::new(&files, |attr| (attr.config >> 32 != 0).then_some(Errno::NOENT));
    let plan = machine.try_plan("", "pid == 1", stacks(CallGraph::FramePointers)).unwrap();
    let summary = plan.events[..2].iter().map(|PlannedEvent { spec, cpus, delivery, .. }| {
        format!("{} {} {:#x} {cpus} {delivery:?}", spec.name, spec.attr.kind, spec.attr.config)
    });
    let expected = [
        "armv8_cortex_a53/cycles/ 8 0x11 0-3 Relayed",
        "armv8_cortex_a72/cycles/ 9 0x11 4-7 Relayed",
    ];
    assert_eq!(Vec::from_iter(summary), expected);
}

#[test]
fn pebs_shows_a_filter_every_sample() {
    // Without `wakeup_events` the driver reloads the counter by itself, and without a clock it
    // batches samples. The filter would miss samples either way.
    let attr = intel().event("cpu/cpu-cycles,period=1000/pp", "", plain).spec.attr;
    assert_eq!(attr.wakeup_after, 0);
    let attr = intel().event("cpu/cpu-cycles,period=1000/pp", "pid == 1", plain).spec.attr;
    assert!(attr.wakeup_after > 1 << 30 && !attr.has(Flags::WATERMARK));
    assert!(attr.has(Flags::USE_CLOCKID) && attr.samples(SampleType::TIME));
}

#[test]
fn samples_with_fields_that_only_the_hardware_has_are_not_relayed() {
    let with_weight =
        |sampling: &mut Sampling| sampling.fields = SampleType::CALLCHAIN | SampleType::WEIGHT;
    let cases = [
        amd().event("cycles", "pid == 1", stacks(CallGraph::FramePointers)),
        amd().event("cycles:p", "pid == 1", stacks(CallGraph::FramePointers)),
        amd().event("ibs_op//", "pid == 1", stacks(CallGraph::FramePointers)),
        intel().event("cycles", "pid == 1", with_weight),
    ];
    assert_eq!(cases.map(|event| event.delivery == Delivery::Relayed), [true, false, false, false]);
}

#[test]
fn an_unprivileged_users_events_exclude_the_kernel() {
    let machine = Fixture::new(CORE_PMU, |attr| {
        let walks_kernel =
            attr.samples(SampleType::CALLCHAIN) && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL);
        (!attr.has(Flags::EXCLUDE_KERNEL) || walks_kernel).then_some(Errno::ACCESS)
    });
    for (event, name) in [("", "cycles:Pu"), ("cpu-clock", "cpu-clock:u"), ("faults:u", "faults:u")]
    {
        let spec = machine.event(event, "", stacks(CallGraph::FramePointers)).spec;
        assert_eq!(((machine.refuse)(&spec.attr), spec.name.as_str()), (None, name));
    }
}

#[test]
fn linux_5_10_is_asked_for_nothing_that_it_lacks() {
    let machine = Fixture::new("", |attr| {
        let is_too_new = attr.read_format.contains(ReadFormat::LOST)
            || attr.has(Flags::BUILD_ID)
            || attr.sample_type.bits() >= SampleType::DATA_PAGE_SIZE.bits();
        is_too_new.then_some(Errno::INVAL)
    });
    let all = |it: &mut Sampling| (it.fields, it.build_ids) = (SampleType::WEIGHT_STRUCT, true);
    let plan = machine.try_plan("faults,cs", "", all).unwrap();
    assert!(plan.events.iter().all(|event| (machine.refuse)(&event.spec.attr).is_none()));
    assert!(plan.events[0].spec.attr.samples(SampleType::WEIGHT));
    assert_eq!(plan.lanes(), [[0], [1], [2]]);
    let refusal = machine.try_plan("faults", "", |it| it.fields = SampleType::CODE_PAGE_SIZE).err();
    assert!(refusal.unwrap().to_string().contains("Linux 5.11"));
}

#[test]
fn flags_that_leave_nothing_to_see_are_refused() {
    assert!(intel().try_plan("cycles:k", "", |it| it.level = Some(PrivilegeLevel::User)).is_err());
    assert!(
        intel()
            .try_plan("cycles", "stack == f", |it| it.stack_level = Some(PrivilegeLevel::User))
            .is_err()
    );
}
