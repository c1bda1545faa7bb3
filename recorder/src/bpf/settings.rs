//! Decides where in the kernel each of a filter's fields comes from.

use anyhow::{Context, Result, ensure};
use recorder_common::field::Field;
use recorder_common::kernel::{Architecture, Delivery, PreparedField, Settings};
use recorder_common::stack::TaskLayout;

use super::hook;
use crate::filter::Filter;
use crate::filter::predicate::Subject;
use crate::format::attr::{Attr, SampleType, UserStack};
use crate::host::btf::Btf;
use crate::host::cgroups::Hierarchy;
use crate::host::kernel_types::{KernelTypes, knows_all_task_ids, pid_namespace, prepares_samples};
use crate::plan::PlannedEvent;

const LOW_HALF: u64 = u32::MAX as u64;

pub fn for_event(filter: &Filter, event: &PlannedEvent, types: &KernelTypes) -> Result<Settings> {
    let attr = &event.ring_attr();
    let mut settings = Settings {
        delivery: event.delivery,
        aggregates_stacks: (event.delivery == Delivery::Aggregated
            && attr.samples(SampleType::CALLCHAIN))
        .into(),
        architecture: Architecture::NATIVE,
        pid_namespace: pid_namespace().unwrap_or_default(),
        comm_facts: filter.facts_about(&[Subject::Comm]),
        code_facts: filter.facts_about(&[Subject::Dso, Subject::Sym]),
        stack_facts: filter.facts_about(&[Subject::Stack]),
        copies_stacks: (event.user_stack == UserStack::Copied).into(),
        walks_user_stacks: event.user_stack.is_walked().into(),
        cgroup_facts: filter.cgroup_facts(),
        max_stack: attr.frame_limit() as u64,
        ..Settings::NOTHING
    };
    let mut terms: Vec<_> = filter.terms().collect();
    terms.sort_by_key(|term| term.field as u8);
    terms.dedup_by_key(|term| term.field);
    if settings.copies_stacks != 0 || !settings.stack_facts.is_empty() {
        match types.btf().and_then(task_layout) {
            Some(layout) => settings.task = layout,
            None => ensure!(settings.copies_stacks == 0, "whole stacks need the kernel's BTF"),
        }
    }
    let add_field = |settings: &mut Settings, field: Field, name: &str| {
        let Some((member, extra_offset, mask)) = prepared_member(field, &event.spec.attr) else {
            settings.direct.insert(field);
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
    let tests_cgroup_id = terms.iter().any(|term| term.field == Field::Cgroup);
    if !settings.cgroup_facts.is_empty() && !tests_cgroup_id {
        // Where the id is out of the program's reach, paths are left to userspace.
        let _ = add_field(&mut settings, Field::Cgroup, "cgroup");
    }
    Ok(settings)
}

fn task_layout(btf: &Btf) -> Option<TaskLayout> {
    let [address_space, thread, signal_stack, signal_stack_size] =
        btf.offsets("task_struct", ["mm", "thread", "sas_ss_sp", "sas_ss_size"])?;
    let thread_pointer = if cfg!(target_arch = "aarch64") { "uw" } else { "fsbase" };
    Some(TaskLayout {
        address_space,
        thread_pointer: thread + btf.offset("thread_struct", thread_pointer)?,
        signal_stack,
        signal_stack_size,
        main_stack_top: btf.offset("mm_struct", "start_stack")?,
        mapping_end: btf.offset("vm_area_struct", "vm_end")?,
    })
}

/// Fills in what the mapping hook needs, and returns the id of the function to hook.
pub fn for_hook(settings: &mut Settings, types: &KernelTypes) -> Option<u32> {
    let btf = types.btf()?;
    settings.task_start_offset = btf.offset("task_struct", "start_time")?;
    settings.mapping_flags_offset = btf.offset("vm_area_struct", "vm_flags")?;
    btf.function_id(hook::FUNCTION)
}

/// The member of `perf_sample_data` that holds a field, an offset into it and a mask. `None` if
/// the program has a cheaper source that gives the same value.
fn prepared_member(field: Field, attr: &Attr) -> Option<(&'static str, u64, u64)> {
    let whole = |member| Some((member, 0, u64::MAX));
    match field {
        Field::Pid if pid_namespace().is_some() && knows_all_task_ids() => {
            Some(("tid_entry", 0, LOW_HALF))
        }
        Field::Tid if pid_namespace().is_some() && knows_all_task_ids() => {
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
