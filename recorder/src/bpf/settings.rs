//! Builds an event's [`Settings`]: what its program does, and where in the kernel each of the
//! filter's fields comes from.
//!
//! A field that no helper gives is read from the kernel's `perf_sample_data`, at an offset from
//! BTF.

use anyhow::{Context, Result, ensure};
use recorder_common::field::{Facts, Field};
use recorder_common::files::FileLayout;
use recorder_common::kernel::{
    Architecture, ChangeLayout, Delivery, MAX_WATCHED_RINGS, PreparedField, Settings, Tested,
};
use recorder_common::probes::ProbeSettings;
use recorder_common::stack::TaskLayout;
use recorder_common::tasks::PidLayout;
use rustix::param::page_size;

use super::labels::label_settings;
use crate::filter::predicate::{Predicate, Subject};
use crate::filter::terms::TERMS;
use crate::filter::{Filter, is_recorded};
use crate::format::attr::{Attr, Flags, SampleType, UserStack};
use crate::format::event_kind::EventKind;
use crate::host::btf::Btf;
use crate::host::cgroups::Hierarchy;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::{has_cookies, has_find_vma, pid_namespace, prepares_samples};
use crate::plan::PlannedEvent;
use crate::plan::capabilities::Capabilities;

const LOW_HALF: u64 = u32::MAX as u64;

pub fn for_event(event: &PlannedEvent, machine: &dyn Capabilities) -> Result<Settings> {
    let keep_all = Filter::default();
    let filter = event.filter.as_ref().map_or(&keep_all, |placement| &placement.filter);
    let attr = &event.ring_attr();
    let types = machine.types();
    let counts_stacks =
        event.delivery == Delivery::Aggregated && attr.samples(SampleType::CALLCHAIN);
    let halves = Flags::EXCLUDE_CALLCHAIN_KERNEL | Flags::EXCLUDE_CALLCHAIN_USER;
    let mut settings = Settings {
        delivery: event.delivery,
        counts_kernel_frames: (counts_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL)).into(),
        counts_user_frames: (counts_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_USER)).into(),
        may_walk_stacks: (attr.precision() == 0 || !attr.flags.intersects(halves)).into(),
        architecture: Architecture::NATIVE,
        pid_namespace: pid_namespace().unwrap_or_default(),
        is_changeable: event.is_changeable.into(),
        tested: if event.is_changeable { testable(event) } else { tested_by(filter) },
        copies_stacks: (event.user_stack == UserStack::Copied).into(),
        reads_interpreters: event.reads_interpreters().into(),
        walks_user_stacks: event.user_stack.is_walked().into(),
        max_stack: attr.frame_limit() as u64,
        following: event.following,
        ..Settings::NOTHING
    };
    if attr.precision() > 0 {
        // The program would scan the stack of a later moment than the hardware's record, by which
        // time the wanted function may have returned. Userspace decides instead.
        settings.tested.stack = Facts::NONE;
    }
    let mut terms: Vec<_> = filter.terms().collect();
    terms.sort_by_key(|term| term.field as u8);
    terms.dedup_by_key(|term| term.field);
    if let Some(labels) = &event.labels {
        settings.labels =
            label_settings(labels, attr.event_kind() == EventKind::Probe, types.btf())?;
    }
    let reads_tasks = settings.labels.are_on()
        || settings.copies_stacks != 0
        || attr.event_kind().is_from_ebpf()
        || event.following.is_on();
    if reads_tasks || !settings.tested.stack.is_empty() {
        match types.btf().and_then(task_layout) {
            Some(layout) => settings.task = layout,
            None => ensure!(
                !reads_tasks,
                "waits, probes and whole stacks need the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF"
            ),
        }
    }
    if event.delivery == Delivery::Aggregated
        || settings.tested.needs_mappings()
        || event.following.is_on()
    {
        settings.changes = types.btf().and_then(change_layout).unwrap_or(ChangeLayout::UNKNOWN);
    }
    if !settings.tested.code.is_empty() && !event.is_changeable && can_look_up_by_file(filter, attr)
    {
        settings.files = types.btf().and_then(file_layout).unwrap_or(FileLayout::UNKNOWN);
    }
    let add_field = |settings: &mut Settings, field: Field, name: &str| {
        let prepared = prepared_member(field, &event.spec.attr, machine);
        let readable = if attr.event_kind().is_from_ebpf() { None } else { prepared };
        let Some((member, extra_offset, mask)) = readable else {
            // The helper cannot give a version 1 cgroup: only a perf event's sample has it, and the
            // wait programs read it from the task.
            if field != Field::Cgroup || prepared.is_none() {
                settings.direct.insert(field);
            }
            return Ok(());
        };
        let btf = types.btf().with_context(|| {
            format!("the filter term `{name}` needs the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF, or drop the term")
        })?;
        ensure!(
            prepares_samples(btf),
            "the filter term `{name}` needs Linux 6.3 or later, where the kernel fills in a sample \
             before it asks the filter; upgrade, or apply the term with `report --filter`"
        );
        let offset = (btf.offset("perf_sample_data", member)).with_context(|| {
            format!("this kernel's samples have no `{member}`; drop the term `{name}`")
        })?;
        settings.prepared[settings.prepared_len as usize] =
            PreparedField { slot: field as u64, byte_offset: offset + extra_offset, mask };
        settings.prepared_len += 1;
        Ok(())
    };
    for term in &terms {
        add_field(&mut settings, term.field, term.names[0])?;
    }
    let mut fields = Vec::from_iter(terms.iter().map(|term| term.field));
    let is_wanted = |field| match field {
        Field::Cgroup if !settings.tested.cgroup.is_empty() => true,
        Field::Uid | Field::Gid => event.is_changeable,
        // A relayed sample gets a time and an id of its own, so the event's are not tested.
        Field::Time | Field::Id if !attr.event_kind().is_from_ebpf() => false,
        _ => event.is_changeable && is_recorded(field, attr),
    };
    for term in Vec::from_iter(TERMS.iter().filter(|term| is_wanted(term.field))) {
        if !fields.contains(&term.field) {
            fields.push(term.field);
            // A field that the program cannot read is left for userspace to test.
            let _ = add_field(&mut settings, term.field, term.names[0]);
        }
    }
    Ok(settings)
}

pub fn tested_by(filter: &Filter) -> Tested {
    Tested {
        comm: filter.facts_about(&[Subject::Comm]),
        code: filter.facts_about(&[Subject::Dso, Subject::Sym]),
        stack: filter.facts_about(&[Subject::Stack]),
        cgroup: filter.cgroup_facts(),
    }
}

/// The facts that any filter which the event is later given could test.
fn testable(event: &PlannedEvent) -> Tested {
    let all_if = |is_possible| if is_possible { Facts::ALL } else { Facts::NONE };
    Tested {
        comm: all_if(true),
        code: all_if(true),
        stack: all_if(event.user_stack.is_raw()),
        cgroup: all_if(event.ring_attr().samples(SampleType::CGROUP)),
    }
}

/// Whether the program may look code up by its file. Not if the filter tests a path, since one file
/// can have several. And records must use the monotonic clock, so that their times can be compared
/// with the time at which the program saw the file.
fn can_look_up_by_file(filter: &Filter, attr: &Attr) -> bool {
    let is_about_path = |(_, test): (u8, &Predicate)| match test {
        Predicate::Name(Subject::Dso, pattern) => pattern.text.contains('/'),
        _ => false,
    };
    Clock(attr.clock_id) == Clock::MONOTONIC && !filter.facts().any(is_about_path)
}

pub fn task_layout(btf: &Btf) -> Option<TaskLayout> {
    let members = ["mm", "thread", "sas_ss_sp", "sas_ss_size", "stack"];
    let [address_space, thread, signal_stack, signal_stack_size, kernel_stack] =
        btf.offsets("task_struct", members)?;
    let thread_pointer = if cfg!(target_arch = "aarch64") { "uw" } else { "fsbase" };
    let is_sanitized = btf.offset("task_struct", "kasan_depth").is_some();
    let kernel_stack_bytes = (16 << 10 << u32::from(is_sanitized)).max(page_size() as u64);
    Some(TaskLayout {
        address_space,
        thread_pointer: thread + btf.offset("thread_struct", thread_pointer)?,
        signal_stack,
        signal_stack_size,
        kernel_stack,
        user_registers: kernel_stack_bytes - btf.size("pt_regs")?,
        main_stack_top: btf.offset("mm_struct", "start_stack")?,
        mapping_end: btf.offset("vm_area_struct", "vm_end")?,
    })
}

pub fn pid_layout(btf: &Btf) -> Option<PidLayout> {
    let [own_pid, leader] = btf.offsets("task_struct", ["thread_pid", "group_leader"])?;
    let [level, numbers] = btf.offsets("pid", ["level", "numbers"])?;
    Some(PidLayout { own_pid, leader, level, numbers, number_bytes: btf.size("upid")? })
}

pub fn for_probes(btf: &Btf) -> Option<ProbeSettings> {
    let [global_pid, exit_state, on_cpu, voluntary_switches, involuntary_switches] =
        btf.offsets("task_struct", ["tgid", "exit_state", "on_cpu", "nvcsw", "nivcsw"])?;
    let in_task = |member| btf.offset("task_struct", member);
    let queued_time = || Some(in_task("sched_info")? + btf.offset("sched_info", "run_delay")?);
    Some(ProbeSettings {
        has_cookies: has_cookies(btf).into(),
        cpu_time: in_task("se")? + btf.offset("sched_entity", "sum_exec_runtime")?,
        queued_time: queued_time().unwrap_or(0),
        pids: pid_layout(btf)?,
        global_pid,
        state: in_task("__state").or_else(|| in_task("state"))?,
        exit_state,
        on_cpu,
        voluntary_switches,
        involuntary_switches,
    })
}

pub fn change_layout(btf: &Btf) -> Option<ChangeLayout> {
    let [start_time, address_space, exec_count] =
        btf.offsets("task_struct", ["start_time", "mm", "self_exec_id"])?;
    let [ring_head, ring_losses] = btf.offsets("perf_buffer", ["head", "lost"])?;
    let cpus = CpuList::possible().ok()?.index_bound().into();
    Some(ChangeLayout {
        map_entries: btf.offset("bpf_array", "ptrs")?,
        ring: btf.offset("perf_event", "rb")?,
        ring_head,
        ring_losses,
        side_band_rings: if cpus <= MAX_WATCHED_RINGS { cpus } else { 0 },
        start_time,
        address_space,
        exec_count,
        mapping_flags: btf.offset("vm_area_struct", "vm_flags")?,
        lock_sequence: btf.offset("mm_struct", "mm_lock_seq").unwrap_or(0),
        // The attr's flags are bit fields, of which `disabled` is the first.
        event_flags: btf.offset("perf_event", "attr")?
            + btf.offset("perf_event_attr", "disabled")?,
    })
}

/// Where an inode has the seconds and the nanoseconds of its ctime.
pub(super) fn change_time_offsets(btf: &Btf) -> Option<[u64; 2]> {
    let as_one_member = |name| btf.offset("inode", name).map(|offset| [offset, offset + 8]);
    (btf.offsets("inode", ["i_ctime_sec", "i_ctime_nsec"]))
        .or_else(|| ["__i_ctime", "i_ctime"].into_iter().find_map(as_one_member))
}

fn file_layout(btf: &Btf) -> Option<FileLayout> {
    if !has_find_vma(btf) {
        return None;
    }
    let [mapping_start, mapping_first_page, mapping_file] =
        btf.offsets("vm_area_struct", ["vm_start", "vm_pgoff", "vm_file"])?;
    let [inode, path] = btf.offsets("file", ["f_inode", "f_path"])?;
    let [number, size] = btf.offsets("inode", ["i_ino", "i_size"])?;
    let [change_seconds, change_nanoseconds] = change_time_offsets(btf)?;
    Some(FileLayout {
        mapping_start,
        mapping_first_page,
        mapping_file,
        inode,
        directory_entry: path + btf.offset("path", "dentry")?,
        name_hash: btf.offset("dentry", "d_name")? + btf.offset("qstr", "hash_len")?,
        number,
        size,
        change_seconds,
        change_nanoseconds,
        page_bytes: page_size() as u64,
    })
}

/// The member of `perf_sample_data` that holds a field, an offset into it and a mask. `None` if
/// the program has a cheaper source that gives the same value.
fn prepared_member(
    field: Field,
    attr: &Attr,
    machine: &dyn Capabilities,
) -> Option<(&'static str, u64, u64)> {
    let whole = |member| Some((member, 0, u64::MAX));
    match field {
        Field::Pid if pid_namespace().is_some() && machine.knows_all_task_ids() => {
            Some(("tid_entry", 0, LOW_HALF))
        }
        Field::Tid if pid_namespace().is_some() && machine.knows_all_task_ids() => {
            Some(("tid_entry", 4, LOW_HALF))
        }
        Field::Cgroup if Hierarchy::find().is_ok_and(|found| found.is_legacy) => whole("cgroup"),
        Field::Weight if attr.samples(SampleType::WEIGHT_STRUCT) => Some(("weight", 0, LOW_HALF)),
        Field::Weight | Field::WeightParts => whole("weight"),
        Field::Id => whole("id"),
        Field::Time => whole("time"),
        Field::PhysAddr => whole("phys_addr"),
        Field::Transaction => whole("txn"),
        Field::DataSource => whole("data_src"),
        Field::CodePageSize => whole("code_page_size"),
        Field::DataPageSize => whole("data_page_size"),
        _ => None,
    }
}
