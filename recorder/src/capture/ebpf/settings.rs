//! Decides where in the kernel each of a filter's fields comes from.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use recorder_common::field::Field;
use recorder_common::kernel::{Architecture, PreparedField, Settings};

use super::btf::{self, Btf};
use crate::capture::cgroup::Hierarchy;
use crate::filter::Filter;
use crate::format::attr::{Attr, SampleType};

const INITIAL_PID_NAMESPACE_INODE: u64 = 0xefff_fffc;
const LOW_HALF: u64 = u32::MAX as u64;

pub fn for_filter(filter: &Filter, attr: &Attr) -> Result<Settings> {
    let architecture =
        if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };
    let mut settings = Settings { architecture, ..Settings::NOTHING };
    let mut terms = filter.terms();
    terms.sort_by_key(|term| term.field as u8);
    terms.dedup_by_key(|term| term.field);
    let mut prepared = Vec::new();
    for term in terms {
        match prepared_member(term.field, attr) {
            Some(member) => prepared.push((term, member)),
            None => settings.direct.insert(term.field),
        }
    }
    let Some((first, _)) = prepared.first() else { return Ok(settings) };

    let name = first.names[0];
    let no_btf = || {
        format!(
            "the filter term `{name}` needs the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF, or drop the term"
        )
    };
    let bytes = btf::of_this_kernel().with_context(no_btf)?;
    let btf = Btf::parse((*bytes).as_ref()).with_context(no_btf)?;
    // This function was split off when the sample came to be filled in before the program runs.
    ensure!(
        btf.has_function("perf_prepare_header"),
        "the filter term `{name}` needs Linux 6.3 or later, where the kernel fills in a sample \
         before it asks the filter; upgrade, or drop the term"
    );
    settings.prepared_len = prepared.len() as u64;
    for (entry, (term, (member, extra_offset, mask))) in settings.prepared.iter_mut().zip(prepared)
    {
        let offset = (btf.offset("perf_sample_data", member)).with_context(|| {
            format!("this kernel's samples have no `{member}`; drop the term `{}`", term.names[0])
        })?;
        *entry =
            PreparedField { slot: term.field as u64, byte_offset: offset + extra_offset, mask };
    }
    Ok(settings)
}

/// The member of `perf_sample_data` that holds a field, an offset into it and a mask. `None` if
/// the program has a cheaper source that gives the same value.
fn prepared_member(field: Field, attr: &Attr) -> Option<(&'static str, u64, u64)> {
    let whole = |member| Some((member, 0, u64::MAX));
    match field {
        Field::Pid if in_pid_namespace() => Some(("tid_entry", 0, LOW_HALF)),
        Field::Tid if in_pid_namespace() => Some(("tid_entry", 4, LOW_HALF)),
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

fn in_pid_namespace() -> bool {
    std::fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_PID_NAMESPACE_INODE)
}
